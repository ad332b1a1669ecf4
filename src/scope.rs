//! Choosing where memory goes, from stable Rust.

use crate::options::Scope;
use crate::{Error, heap};

/// Like [`reserve`](crate::reserve), for `node` and from any thread.
///
/// The memory serves [`with_node`], `OnNode`, and the threads that run on that node.
///
/// # Errors
/// As for `reserve`; if the node has too little room; and [`Error::NoSuchNode`].
pub fn reserve_on(node: u32, bytes: usize) -> Result<(), Error> {
    heap::reserve_on(node, bytes)
}

/// Runs `work`, and places all that this thread allocates from the heap meanwhile on `node`.
///
/// The blocks lie there whichever thread writes them, and stay when they are resized later. Scopes
/// nest, and end on a panic too. Other threads are not affected, even those that `work` starts. Entering
/// and leaving empty the thread's cache, so put a scope around a loop rather than in it.
///
/// ```
/// #[global_allocator]
/// static HEAP: numaheap::NumaHeap = numaheap::NumaHeap::new();
///
/// # fn main() -> Result<(), numaheap::Error> {
/// # let node = numaheap::node_of(&Box::new(1_u8)).unwrap_or(0);
/// let mut table = numaheap::with_node(node, || vec![0_u64; 1 << 20])?;
/// table.resize(4 << 20, 1);
/// # Ok(())
/// # }
/// ```
///
/// # Errors
/// [`Error::NoSuchNode`] if the node does not exist, has no memory, or is closed to the process by its
/// cpuset or by `numactl --membind`. `work` is then not run.
pub fn with_node<R>(node: u32, work: impl FnOnce() -> R) -> Result<R, Error> {
    heap::scope::check(Scope::Node(node)).map(|()| within(Scope::Node(node), work))
}

/// Like [`with_node`], but the pages take turns on all allowed nodes that have CPUs. That suits a table
/// that threads on every node use.
pub fn with_interleave<R>(work: impl FnOnce() -> R) -> R {
    _ = heap::scope::check(Scope::Interleave);
    within(Scope::Interleave, work)
}

fn within<R>(scope: Scope, work: impl FnOnce() -> R) -> R {
    struct Outer(Scope);

    impl Drop for Outer {
        fn drop(&mut self) {
            heap::scope::enter(self.0);
        }
    }

    let _outer = Outer(heap::scope::enter(scope));
    work()
}
