//! A NUMA-aware memory allocator.

#![deny(unsafe_code)]

#[cfg(target_os = "linux")]
#[allow(dead_code)]
mod sys;

#[allow(dead_code, unused_imports)]
mod options;

pub use options::{Config, Helper, HugePages, Placement};
