//! One name for both ways into the heap, so that what watches blocks is written once.

use crate::options::Config;
use core::alloc::Layout;

/// Where a block is to come from.
#[derive(Clone, Copy)]
pub enum Origin<'a> {
    /// This thread's cache or node, as for `NumaHeap`.
    Here(&'a Config),
    /// A node that has passed [`super::on_node::check`].
    #[cfg(feature = "allocator-api2")]
    Node(u32),
    /// The arena of the live block at this address, which [`super::on_node::must_stay`].
    Beside(usize),
}

impl Origin<'_> {
    #[inline(always)]
    pub fn allocate(self, layout: Layout, zeroed: bool) -> *mut u8 {
        match self {
            Self::Here(config) if zeroed => super::allocate_zeroed(layout, config),
            Self::Here(config) => super::allocate(layout, config),
            #[cfg(feature = "allocator-api2")]
            Self::Node(node) => super::on_node::allocate(node, layout, zeroed),
            // SAFETY: the block is live.
            Self::Beside(block) => unsafe { super::on_node::allocate_beside(block, layout) },
        }
    }

    /// Resizes a block. After null it is as it was.
    ///
    /// # Safety
    /// The block came from here with `old`. Only a named node allows the alignment to change.
    #[inline(always)]
    pub unsafe fn reallocate(self, block: *mut u8, old: Layout, new: Layout) -> *mut u8 {
        // SAFETY: as the caller promises.
        unsafe {
            match self {
                Self::Here(config) => super::reallocate(block, old, new.size(), config),
                #[cfg(feature = "allocator-api2")]
                Self::Node(node) => super::on_node::reallocate(node, block, old, new),
                Self::Beside(_) => core::ptr::null_mut(),
            }
        }
    }
}
