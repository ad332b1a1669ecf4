//! A device's streams, joined to a pool, and who holds a buffer while they use it.

pub mod joined;
#[cfg(all(test, target_os = "linux"))]
mod tests;
pub mod transfer;

pub use joined::PinnedStream;
pub use transfer::Transfer;
