//! What stands in for the sampler without the `profile` feature: nothing, once it is inlined.

use crate::policy::class::Class;
use crate::spans::Block;
use crate::sys::lock::Hold;

#[inline(always)]
pub fn after_miss(_: Class, _: impl Fn(usize), refill: impl FnOnce() -> *mut u8) -> *mut u8 {
    refill()
}

#[inline(always)]
pub fn free_small(block: Block) -> Result<(), Block> {
    Err(block)
}

#[inline(always)]
pub fn allocated(block: *mut u8, _size: usize) -> *mut u8 {
    block
}

#[inline(always)]
pub fn freeing(_block: usize) {}

#[inline(always)]
pub fn resizing(_block: usize, _size: usize, resize: impl FnOnce() -> *mut u8) -> *mut u8 {
    resize()
}

pub fn trim() {}

pub fn each_lock(_visit: &mut dyn FnMut(&'static dyn Hold)) {}
