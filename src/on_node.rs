//! [`OnNode`], the allocator for one node.

#![allow(unsafe_code)]

use crate::Error;
use crate::entry::on_node;
use crate::heap::meter;
use allocator_api2::alloc::{AllocError, Allocator};
use core::alloc::Layout;
use core::ptr::{self, NonNull};

/// An allocator whose blocks lie on one node, whichever thread allocates or grows them.
///
/// It works with the `Vec` and `Box` of `allocator-api2` and with hashbrown, under any global
/// allocator. Its blocks come straight from the node's arena, so a small one costs a lock. When the
/// node is full the kernel takes pages from the nearest allowed one.
///
/// ```
/// let here = 0_u8;
/// let node = numaheap::node_of(&here).unwrap_or(0);
/// let mut numbers = allocator_api2::vec::Vec::new_in(numaheap::OnNode::new(node)?);
/// numbers.extend(0..1_000_000);
/// # Ok::<(), numaheap::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash, Debug)]
pub struct OnNode {
    node: u32,
}

impl OnNode {
    /// An allocator for `node`, as the kernel numbers it.
    ///
    /// # Errors
    /// [`Error::NoSuchNode`] if the node does not exist, has no memory, or is closed to the process
    /// by its cpuset or by `numactl --membind`.
    pub fn new(node: u32) -> Result<Self, Error> {
        on_node::check(node).map(|()| Self { node })
    }

    /// The node that it allocates on.
    pub fn node(&self) -> u32 {
        self.node
    }

    /// Makes a block of `old`, which may be empty and so no block at all, into one of `new`.
    ///
    /// # Safety
    /// Unless `old` is empty, this allocator gave the block with that layout.
    unsafe fn change(
        self,
        block: *mut u8,
        old: Layout,
        new: Layout,
        zeroed: bool,
    ) -> Result<NonNull<[u8]>, AllocError> {
        // SAFETY: as the caller promises, and no empty layout reaches the heap.
        let changed = unsafe {
            match (old.size(), new.size()) {
                (0, 0) => ptr::without_provenance_mut(new.align()),
                (0, _) => on_node::allocate(self.node, new, zeroed),
                (_, 0) => {
                    on_node::free(block, old);
                    ptr::without_provenance_mut(new.align())
                }
                (kept, _) => {
                    let changed = on_node::reallocate(self.node, block, old, new);
                    if zeroed && !changed.is_null() {
                        changed.add(kept).write_bytes(0, new.size() - kept);
                    }
                    changed
                }
            }
        };
        meter::resized(changed, old.size(), new.size());
        NonNull::new(ptr::slice_from_raw_parts_mut(changed, new.size())).ok_or(AllocError)
    }
}

const EMPTY: Layout = Layout::new::<()>();

// SAFETY: blocks stay valid until they are freed, and copies of the handle share one heap. Each
// block is reported at exactly the size asked for, so it comes back with the same layout.
unsafe impl Allocator for OnNode {
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        // SAFETY: the old layout is empty.
        unsafe { self.change(ptr::null_mut(), EMPTY, layout, false) }
    }

    fn allocate_zeroed(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        // SAFETY: the old layout is empty.
        unsafe { self.change(ptr::null_mut(), EMPTY, layout, true) }
    }

    unsafe fn deallocate(&self, block: NonNull<u8>, layout: Layout) {
        // SAFETY: the trait's contract is that of `change`.
        _ = unsafe { self.change(block.as_ptr(), layout, EMPTY, false) };
    }

    unsafe fn grow(
        &self,
        block: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Result<NonNull<[u8]>, AllocError> {
        // SAFETY: the trait's contract is that of `change`.
        unsafe { self.change(block.as_ptr(), old, new, false) }
    }

    unsafe fn grow_zeroed(
        &self,
        block: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Result<NonNull<[u8]>, AllocError> {
        // SAFETY: the trait's contract is that of `change`, and `new` is no smaller.
        unsafe { self.change(block.as_ptr(), old, new, true) }
    }

    unsafe fn shrink(
        &self,
        block: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Result<NonNull<[u8]>, AllocError> {
        // SAFETY: the trait's contract is that of `change`.
        unsafe { self.change(block.as_ptr(), old, new, false) }
    }
}
