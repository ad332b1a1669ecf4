//! The pinned pool's part of `include/numaheap.h`, which documents these functions.
//!
//! Both `libnumaheap.so` and `libnumaheap_pool.so` export them. A process may have both, and then
//! one takes the other's place in every function. So none is called by its name here.

#![cfg(all(target_os = "linux", target_env = "gnu", target_pointer_width = "64"))]

pub mod arguments;
mod buffer;
pub mod error;
mod gpu;
mod owners;
mod pointer;
mod pool;
mod stream;
