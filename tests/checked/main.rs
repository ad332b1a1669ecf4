//! Checked mode: each misuse aborts a child process with its line, and correct programs run on.

#![cfg(all(target_os = "linux", target_pointer_width = "64"))]
#![allow(clippy::undocumented_unsafe_blocks, reason = "most of them are the misuse under test")]

mod correct;
mod misuse;

use std::alloc::{GlobalAlloc, Layout};
use std::env;
use std::process::{Command, Output};

#[global_allocator]
static HEAP: numaheap::NumaHeap = numaheap::NumaHeap::new();

const MIB: usize = 1 << 20;

fn layout(size: usize) -> Layout {
    Layout::from_size_align(size, 8).unwrap()
}

/// The two ways into the heap.
#[derive(Clone, Copy, Debug)]
enum Handle {
    Global,
    #[cfg(feature = "allocator-api2")]
    OnNode,
}

#[cfg(feature = "allocator-api2")]
fn on_node() -> impl allocator_api2::alloc::Allocator {
    numaheap::OnNode::new(numaheap::node_of(&*Box::new(1_u8)).unwrap_or(0)).unwrap()
}

#[cfg(feature = "allocator-api2")]
use {allocator_api2::alloc::Allocator, std::ptr::NonNull};

impl Handle {
    const ALL: &[Self] = &[
        Self::Global,
        #[cfg(feature = "allocator-api2")]
        Self::OnNode,
    ];

    fn allocate(self, layout: Layout) -> *mut u8 {
        match self {
            Self::Global => unsafe { HEAP.alloc(layout) },
            #[cfg(feature = "allocator-api2")]
            Self::OnNode => on_node().allocate(layout).unwrap().as_ptr().cast(),
        }
    }

    unsafe fn free(self, block: *mut u8, layout: Layout) {
        match self {
            Self::Global => unsafe { HEAP.dealloc(block, layout) },
            #[cfg(feature = "allocator-api2")]
            Self::OnNode => unsafe { on_node().deallocate(NonNull::new(block).unwrap(), layout) },
        }
    }

    unsafe fn resize(self, block: *mut u8, old: Layout, size: usize) -> *mut u8 {
        match self {
            Self::Global => unsafe { HEAP.realloc(block, old, size) },
            #[cfg(feature = "allocator-api2")]
            Self::OnNode => unsafe {
                let new = Layout::from_size_align(size, old.align()).unwrap();
                let resize = if size < old.size() { Allocator::shrink } else { Allocator::grow };
                resize(&on_node(), NonNull::new(block).unwrap(), old, new).unwrap().as_ptr().cast()
            },
        }
    }
}

/// Which case this process is to run, if it is a child.
fn own_case() -> Option<usize> {
    env::var("CHECKED_CASE").ok().map(|case| case.parse().unwrap())
}

/// Runs the calling test again in a child, for one case.
fn run_child(case: usize, variables: &[(&str, &str)]) -> Output {
    Command::new("sh")
        .args(["-c", r#"ulimit -c 0; exec "$@""#, "sh"])
        .arg(env::current_exe().unwrap())
        .args([std::thread::current().name().unwrap(), "--exact", "--nocapture"])
        .env("CHECKED_CASE", case.to_string())
        .envs(variables.iter().copied())
        .output()
        .unwrap()
}
