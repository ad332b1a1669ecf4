//! What the heap tells its user: plain data, the same on every system.

mod error;
mod fallback;
mod stats;
pub mod table;
mod thread;

pub use error::Error;
pub use fallback::Fallback;
pub use stats::{NodeStats, Stats};
pub use thread::ThreadStats;
