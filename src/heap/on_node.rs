//! Allocation on a named node. It goes past the threads' caches, which follow their threads.

use super::sampler;
use crate::helper;
use crate::pages::Arena;
use crate::policy::class::Class;
use crate::process::placement::Site;
use crate::process::settings::settings;
use crate::report::Error;
use crate::spans::{Block, Client};
use crate::supply::large::{self, Large, Requester};
use crate::supply::{Reach, resize, small};
use crate::sys::memory::pointer;
use crate::sys::topology::Node;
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
    let found = Arena::at(Site::On(Node(node))).and_then(|arena| match Class::of(layout) {
        Some(class) => small::allocate_direct(arena, Client::Bound, class, Reach::Here)
            .map(|(block, is_zero)| (block.into_address(), is_zero)),
        None => large::allocate(Requester::bound_to(arena), layout, zeroed)
            .map(|it| (it.address(), zeroed)),
    });
    helper::attend();
    let block = super::or_refused(found.map(|(address, _)| address), layout.size());
    if zeroed && found.is_some_and(|(_, is_zero)| !is_zero) {
        // SAFETY: the block is new, and this long.
        unsafe { block.write_bytes(0, layout.size()) };
    }
    sampler::allocated(block, layout.size())
}

/// # Safety
/// The heap allocated the block with `layout`, and it is not used again.
pub unsafe fn free(block: *mut u8, layout: Layout) {
    sampler::freeing(block.addr());
    // SAFETY: as the caller promises.
    unsafe {
        match Class::of(layout) {
            Some(_) => small::free_direct(Block::from_address(block.addr())),
            None => Large::from_parts(block.addr(), layout).free(),
        }
    }
    helper::attend();
}

/// Resizes a block and keeps it on its node. After null it is as it was.
///
/// # Safety
/// [`allocate`] gave the block, for this node and with `old`.
pub unsafe fn reallocate(node: u32, block: *mut u8, old: Layout, new: Layout) -> *mut u8 {
    // SAFETY: as the caller promises. The copy is between two blocks at least that long.
    unsafe {
        match (Class::of(old), Class::of(new)) {
            (Some(from), Some(to)) if from == to => pointer(block.addr()),
            (None, None) if old.align() == new.align() => {
                let requester = Arena::at(Site::On(Node(node))).map(Requester::bound_to);
                let resize = || {
                    resize::resize(requester?, Large::from_parts(block.addr(), old), old, new)
                        .ok()
                        .map(|it| it.address())
                };
                let resized = sampler::resizing(block.addr(), new.size(), || {
                    super::or_refused(resize(), new.size())
                });
                helper::attend();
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
