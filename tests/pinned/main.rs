//! The pinned pool: `mlock` against the kernel's account, and streams against a test device.

#![cfg(all(feature = "pinned", target_os = "linux"))]

mod backend;
mod copies;
mod device;
mod fork;
mod idle;
mod mlock;
mod nodes;
mod placement;
mod sandbox;
mod streams;
mod support;

// `pinned_cuda` and the unit tests have the system's allocator.
#[global_allocator]
static HEAP: numaheap::NumaHeap = numaheap::NumaHeap::new();
