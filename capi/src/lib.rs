//! `libnumaheap.so`: the heap as the `malloc` of any dynamically linked program.
//!
//! | Module | Job |
//! |---|---|
//! | `malloc` | The C library's functions, with their rules for `errno`, zero and alignment |
//! | `operators` | C++'s `new` and `delete` |
//! | `runtime` | Finds the program's C++ library, for the new-handler and `bad_alloc` |
//! | `process` | What is arranged as the library is loaded |
//! | `alone` | `unshare`, `setuid` and the other calls that the helper makes way for |
//! | `control` | The heap's part of `include/numaheap.h`, which documents its functions |
//!
//! The crate `pool` has the header's other part.
//!
//! Another library can take the place of any exported function, so none is called by its name here.

#![cfg(all(target_os = "linux", target_env = "gnu", target_pointer_width = "64"))]

mod alone;
mod control;
mod error;
mod malloc;
mod operators;
mod process;
mod runtime;

use heap::raw as blocks;

/// For the pinned pool's records and for messages.
#[global_allocator]
static HEAP: heap::NumaHeap = heap::NumaHeap::new();
