//! The heap as a program sees it, judged by the kernel's own account wherever there is one.
//!
//! A process has one heap, so a test that sets options or judges figures runs in a child of its own.

#![cfg(all(target_os = "linux", target_pointer_width = "64"))]

mod bad_input;
mod destructors;
mod figures;
mod footprint;
mod fork;
mod giving_back;
mod growth;
mod helper;
mod limit;
mod model;
mod prefault;
mod reuse;
mod rlimits;
mod sandbox;
mod support;
mod threads;
mod variables;

#[global_allocator]
static HEAP: numaheap::NumaHeap = numaheap::NumaHeap::new();
