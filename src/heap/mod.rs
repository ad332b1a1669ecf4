//! The heap as a whole: sends each call to the small or the large path, sets the heap up, and
//! counts it.
//!
//! The inlined part of each function is a hit in the bin of a tiny block. Everything else is out of line.

#![allow(unsafe_code)]

mod census;
#[cfg(feature = "allocator-api2")]
pub mod on_node;
#[cfg(feature = "checked")]
pub mod origin;
#[cfg(all(feature = "internal-capi", not(feature = "checked")))]
pub mod raw;
#[cfg_attr(not(feature = "profile"), path = "unsampled.rs")]
pub mod sampler;
mod setup;
#[cfg(test)]
mod tests;

pub use census::stats;
#[cfg(feature = "internal-capi")]
pub use setup::watch_forks;

use crate::helper;
use crate::node::budget::Shortage;
use crate::node::settings::settings;
use crate::node::{Arena, purge};
use crate::options::Config;
use crate::policy::class::Class;
use crate::report::Error;
use crate::sys::memory::pointer;
use crate::sys::topology::Topology;
use crate::sys::{memory, numa};
use crate::thread::large::{self, Requester};
use crate::thread::{resize, small, supply, sweep};
use core::alloc::Layout;

#[inline(always)]
fn or_null(block: Option<usize>) -> *mut u8 {
    pointer(block.unwrap_or(0))
}

/// Marks a branch as unlikely. What it calls is then inlined only where the layout is a constant.
#[cold]
#[inline(always)]
fn rarely() {}

/// Allocates a block. `config` is used if this is the first call.
#[inline(always)]
pub fn allocate(layout: Layout, config: &Config) -> *mut u8 {
    match Class::of_tiny(layout) {
        Some(class) => allocate_small(class, config),
        None => {
            rarely();
            allocate_beyond_tiny(layout, config)
        }
    }
}

#[inline]
fn allocate_beyond_tiny(layout: Layout, config: &Config) -> *mut u8 {
    if let Some(class) = Class::of(layout) {
        return allocate_small(class, config);
    }
    match large::take_nearby(layout) {
        Some(chunk) => sampler::allocated(pointer(chunk), layout.size()),
        None => allocate_run(layout, false, config),
    }
}

#[inline(always)]
fn allocate_small(class: Class, config: &Config) -> *mut u8 {
    // SAFETY: `refill` retreats before anything else. Bins hold no null.
    unsafe {
        let Some(block) = small::take(class) else {
            return refill(class, config);
        };
        core::hint::assert_unchecked(block != 0);
        pointer(block)
    }
}

/// # Safety
/// As for [`small::retreat`].
#[cold]
#[inline(never)]
unsafe fn refill(class: Class, config: &Config) -> *mut u8 {
    // SAFETY: as the caller promises.
    unsafe { small::retreat(class) };
    sampler::after_miss(class, || after_miss(config, || small::refill(class)))
}

#[inline(never)]
fn allocate_run(layout: Layout, zeroed: bool, config: &Config) -> *mut u8 {
    let cached = || (!zeroed).then(|| large::take(layout)).flatten();
    let allocate = || large::allocate(Requester::this_thread()?, layout, zeroed);
    let block = cached().map_or_else(|| after_miss(config, allocate), pointer);
    sampler::allocated(block, layout.size())
}

/// Surrounds an allocation that no cache could serve with what such a call owes the heap.
#[inline(always)]
fn after_miss(config: &Config, allocate: impl FnOnce() -> Option<usize>) -> *mut u8 {
    setup::ensure(config);
    let block = allocate();
    helper::attend(true);
    or_null(block)
}

#[inline(always)]
pub fn allocate_zeroed(layout: Layout, config: &Config) -> *mut u8 {
    let Some(class) = Class::of(layout) else { return allocate_run(layout, true, config) };
    let block = allocate_small(class, config);
    if !block.is_null() {
        // SAFETY: the block is new, and this long.
        unsafe { block.write_bytes(0, layout.size()) };
    }
    block
}

/// Frees a block.
///
/// # Safety
/// The heap allocated it with `layout`, and it is not used again.
#[inline(always)]
pub unsafe fn free(block: *mut u8, layout: Layout) {
    #[inline]
    unsafe fn beyond_tiny(block: usize, layout: Layout) {
        // SAFETY: as below.
        unsafe {
            if let Some(class) = Class::of(layout) {
                return free_small(block, class);
            }
            sampler::freeing(block);
            if !large::put(block, layout) {
                free_run(block, layout);
            }
        }
    }

    // SAFETY: as the caller promises, and the layout gives the same class as it did then.
    unsafe {
        match Class::of_tiny(layout) {
            Some(class) => free_small(block.addr(), class),
            None => {
                rarely();
                beyond_tiny(block.addr(), layout);
            }
        }
    }
}

/// # Safety
/// As for [`small::put`].
#[inline(always)]
pub unsafe fn free_small(block: usize, class: Class) {
    #[inline(never)]
    unsafe fn foreign(block: usize, class: Class) {
        // SAFETY: as the caller promises.
        unsafe {
            if !small::put_foreign(block, class) {
                flush(block, class);
            }
        }
    }

    #[cold]
    #[inline(never)]
    unsafe fn flush(block: usize, class: Class) {
        // SAFETY: as the caller promises.
        unsafe { small::flush(block, class) };
        helper::attend(false);
    }

    // SAFETY: as the caller promises.
    unsafe {
        if !small::put(block, class) && !sampler::free_small(block) {
            foreign(block, class);
        }
    }
}

/// # Safety
/// As for [`large::put`].
#[inline(never)]
unsafe fn free_run(block: usize, layout: Layout) {
    // SAFETY: as the caller promises.
    unsafe { large::free(block, layout) };
    helper::attend(true);
}

/// Resizes a block. After null it is as it was.
///
/// # Safety
/// The heap allocated it with `old`, and `size` is valid with that alignment.
#[inline]
pub unsafe fn reallocate(block: *mut u8, old: Layout, size: usize, config: &Config) -> *mut u8 {
    // SAFETY: as the caller promises. The copy is between two blocks at least that long.
    unsafe {
        let new = Layout::from_size_align_unchecked(size, old.align());
        let moved = match (Class::of(old), Class::of(new)) {
            (Some(from), Some(to)) if from == to => return pointer(block.addr()),
            (_, Some(class)) => allocate_small(class, config),
            (Some(_), None) => outgrow(new, config),
            (None, None) => return resize_large(block.addr(), old, new, config),
        };
        if !moved.is_null() {
            moved.copy_from_nonoverlapping(block, old.size().min(size));
            free(block, old);
        }
        moved
    }
}

/// Allocates the large block that a small one grows into.
#[inline(never)]
fn outgrow(layout: Layout, config: &Config) -> *mut u8 {
    let block = after_miss(config, || {
        let requester = Requester::this_thread()?;
        resize::start_growing(requester);
        resize::allocate_growing(requester, layout)
    });
    sampler::allocated(block, layout.size())
}

/// # Safety
/// As for [`resize::resize`].
#[inline(never)]
unsafe fn resize_large(block: usize, old: Layout, new: Layout, config: &Config) -> *mut u8 {
    // SAFETY: as the caller promises.
    let resize = || unsafe { resize::resize(Requester::this_thread()?, block, old, new) };
    sampler::resizing(block, new.size(), || after_miss(config, resize))
}

pub fn reserve(bytes: usize) -> Result<(), Error> {
    setup::ensure_from_outside();
    reserve_here(bytes)
}

fn reserve_here(requested: usize) -> Result<(), Error> {
    let result = Arena::current()
        .ok_or(Shortage::System)
        .and_then(|arena| supply::reserve(arena, requested));
    result.map_err(|shortage| match (shortage, settings().options.limit) {
        (Shortage::Limit, Some(limit)) => Error::OverLimit { requested, limit },
        _ => Error::OutOfMemory { requested },
    })
}

pub fn trim() {
    // There is nothing to give back yet, and the options are the first allocation's to choose.
    if !setup::is_ready() {
        return;
    }
    #[cfg(feature = "checked")]
    crate::checked::trim();
    sampler::trim();
    // Or the helper would replace the stock at once.
    Arena::all().for_each(Arena::cancel_demand);
    small::free_own_stacks();
    sweep::everything();
    purge::anywhere(usize::MAX);
}

pub fn node_of(address: usize) -> Option<u32> {
    // A kernel without NUMA, or a sandbox, refuses the question. With one node we know the answer.
    let only_node = |_| {
        let (nodes, mut report) = (Topology::SYSTEM.with_memory(), [0]);
        let is_resident = memory::residency(address & !(memory::page_size() - 1), &mut report)
            .is_ok()
            && report[0] & 1 == 1;
        nodes.first().filter(|_| nodes.len() == 1 && is_resident)
    };
    numa::node_of_page(address).map_or_else(only_node, |node| node.map(|node| node.0))
}
