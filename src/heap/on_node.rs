//! Allocation on a named node. It goes past the threads' caches, which follow their threads.

use super::sampler;
use crate::helper;
use crate::node::Arena;
use crate::node::placement::Site;
use crate::node::settings::settings;
use crate::node::shard::Client;
use crate::policy::class::Class;
use crate::report::Error;
use crate::sys::topology::Node;
use crate::thread::large::{self, Requester};
use crate::thread::supply::Reach;
use crate::thread::{resize, small};
use core::alloc::Layout;

/// Checks that memory may be taken from `node`.
pub fn check(node: u32) -> Result<(), Error> {
    super::setup::ensure_from_outside();
    let allowed = &settings().plan.allowed;
    if allowed.contains(node) {
        Ok(())
    } else {
        Err(Error::NoSuchNode { node, available: allowed.iter().collect() })
    }
}

/// Allocates on a node that has passed [`check`].
pub fn allocate(node: u32, layout: Layout, zeroed: bool) -> *mut u8 {
    let class = Class::of(layout);
    let block = super::or_null(Arena::at(Site::On(Node(node))).and_then(|arena| match class {
        Some(class) => small::allocate_direct(arena, Client::Bound, class, Reach::Here),
        None => large::allocate(Requester::bound_to(arena), layout, zeroed),
    }));
    helper::attend(true);
    if zeroed && class.is_some() && !block.is_null() {
        // SAFETY: the block is new, and this long.
        unsafe { block.write_bytes(0, layout.size()) };
    }
    sampler::allocated(block, layout.size())
}

/// # Safety
/// The heap allocated the block with `layout`, and it is not used again.
pub unsafe fn free(block: *mut u8, layout: Layout) {
    sampler::freeing(block.addr());
    let is_small = Class::of(layout).is_some();
    // SAFETY: as the caller promises.
    unsafe {
        if is_small { small::free_direct(block.addr()) } else { large::free(block.addr(), layout) }
    }
    helper::attend(!is_small);
}

/// Resizes a block and keeps it on its node. After null it is as it was.
///
/// # Safety
/// [`allocate`] gave the block, for this node and with `old`.
pub unsafe fn reallocate(node: u32, block: *mut u8, old: Layout, new: Layout) -> *mut u8 {
    // SAFETY: as the caller promises. The copy is between two blocks at least that long.
    unsafe {
        match (Class::of(old), Class::of(new)) {
            (Some(from), Some(to)) if from == to => super::or_null(Some(block.addr())),
            (None, None) if old.align() == new.align() => {
                let requester = Arena::at(Site::On(Node(node))).map(Requester::bound_to);
                let resize = || resize::resize(requester?, block.addr(), old, new);
                let resized =
                    sampler::resizing(block.addr(), new.size(), || super::or_null(resize()));
                helper::attend(true);
                resized
            }
            _ => {
                let moved = allocate(node, new, false);
                if !moved.is_null() {
                    moved.copy_from_nonoverlapping(block, old.size().min(new.size()));
                    free(block, old);
                }
                moved
            }
        }
    }
}
