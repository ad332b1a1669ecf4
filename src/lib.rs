//! A NUMA-aware memory allocator.

#![deny(unsafe_code)]

#[cfg(target_os = "linux")]
#[allow(dead_code)]
mod sys;
