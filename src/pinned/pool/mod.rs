//! The pool: its free space, its threads' caches, and when it pins and unpins.
//!
//! | Files | Job |
//! |---|---|
//! | `size`, `limits`, `space`, `decay` | Arithmetic |
//! | `uses`, `block`, `shelf`, `cache`, `stats`, `central` | Records |
//! | `budget`, `fence`, `ending`, `upkeep`, `supply`, `fork` | The slow paths, each using those before it |
//! | `local`, `buffer`, `regions`, `handle`, `builder` | The fast paths, and what programs hold |

mod block;
mod budget;
pub mod buffer;
mod builder;
mod cache;
pub mod central;
mod decay;
mod ending;
mod fence;
#[cfg(target_os = "linux")]
mod fork;
mod handle;
mod limits;
pub mod local;
mod regions;
mod shelf;
mod size;
mod space;
pub mod stats;
pub mod supply;
mod upkeep;
pub mod uses;

pub use buffer::PinnedBuf;
pub use builder::PoolBuilder;
pub use handle::PinnedPool;
pub use regions::Regions;
pub use stats::{PoolStats, Traffic};
