//! A NUMA-aware memory allocator.

#![deny(unsafe_code)]

#[cfg(target_os = "linux")]
#[allow(dead_code, unused_imports)]
mod sys;

#[allow(dead_code, unused_imports)]
mod options;

#[cfg(feature = "pinned")]
pub mod pinned;

pub use options::{Config, Helper, HugePages, Placement};

// hwloc2's copy of hwloc's object structure is right only where pointers have 64 bits.
#[cfg(all(feature = "hwloc", target_os = "linux", target_pointer_width = "64"))]
pub mod hwloc;
