//! Tests that need a machine of a certain kind: several nodes, a cgroup, a hugetlb pool.
//!
//! They change no setting of the machine, and say that they were skipped where it does not suit
//! them. `.ci/guest` prepares guests that do, and there a skipped test fails.

#![cfg(all(target_os = "linux", target_pointer_width = "64"))]

mod asking;
mod cgroup;
mod container;
mod first_touch;
mod full_node;
mod inherited;
mod local;
mod machine;
#[cfg(feature = "allocator-api2")]
mod on_node;
mod option;
mod page_cache;
mod policy;
#[path = "../heap/support/mod.rs"]
mod support;
mod system;
mod uneven;

#[global_allocator]
static HEAP: numaheap::NumaHeap = numaheap::NumaHeap::new();
