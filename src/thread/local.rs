//! The one thread-local variable. It has no destructor, so it can be read until the thread is gone.

use crate::thread::cache::Cache;
use core::cell::Cell;

#[repr(C)]
pub struct Local {
    /// The thread's cache, or [`NO_CACHE`].
    pub cache: Cell<&'static Cache>,
    /// How many blocks the thread has freed without a cache, or [`ENDED`].
    pub uncached_frees: Cell<u32>,
}

/// The thread has given up its cache for good.
pub const ENDED: u32 = u32::MAX;

/// Misses on everything, which spares the fast paths a test for whether there is a cache.
// SAFETY: all zeroes is a cache with every bin and slot closed.
pub static NO_CACHE: Cache = unsafe { core::mem::zeroed() };

thread_local! {
    static LOCAL: Local = const { Local { cache: Cell::new(&NO_CACHE), uncached_frees: Cell::new(0) } };
}

#[inline(always)]
pub fn with<R>(work: impl FnOnce(&Local) -> R) -> R {
    LOCAL.with(work)
}
