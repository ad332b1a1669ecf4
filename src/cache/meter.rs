//! What the calling thread has allocated and freed.
//!
//! The functions that a program calls count here, so the heap's own moves of blocks do not.

use super::local;
use crate::report::ThreadStats;

/// Counts a new block of so many `bytes`, unless it is null.
#[inline(always)]
pub fn allocated(block: *mut u8, bytes: usize) -> *mut u8 {
    if !block.is_null() {
        local::count::<{ local::ALLOCATED }>(bytes);
    }
    block
}

#[inline(always)]
pub fn freed(bytes: usize) {
    local::count::<{ local::FREED }>(bytes);
}

/// Counts the result of a resize, unless it is null, as one block freed and one allocated.
#[inline(always)]
pub fn resized(block: *mut u8, before: usize, after: usize) -> *mut u8 {
    if !block.is_null() {
        freed(before);
    }
    allocated(block, after)
}

#[inline]
pub fn read() -> ThreadStats {
    let [allocated, freed] = local::with(|local| local.bytes.each_ref().map(|it| it.get()));
    ThreadStats { allocated, freed }
}
