//! Where pinned memory comes from: the operating system, and the traits that reach a device.

#[cfg(not(target_os = "linux"))]
pub mod elsewhere;
#[cfg(target_os = "linux")]
mod heap;
#[cfg(target_os = "linux")]
pub mod linux;
pub mod region;
#[cfg(target_os = "linux")]
mod sources;
mod traits;

#[cfg(not(target_os = "linux"))]
pub use elsewhere as host;
#[cfg(target_os = "linux")]
pub use linux as host;
pub use traits::{Backend, Event, Stream, StreamId};
