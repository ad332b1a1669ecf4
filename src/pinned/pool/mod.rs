//! The pool: its free space, its threads' caches, and when it pins and unpins.

pub mod block;
mod budget;
mod buffer;
mod builder;
pub mod cache;
pub mod central;
mod handle;
mod shelf;
mod size;
mod space;
pub mod stats;

pub use buffer::PinnedBuf;
pub use builder::PoolBuilder;
pub use handle::PinnedPool;
pub use stats::{PoolStats, Traffic};
