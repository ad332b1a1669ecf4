//! What the protocols synchronise with. The loom models supply their own under this name.

pub use crossbeam_epoch as epoch;
pub use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, fence};
pub use std::sync::{Mutex, MutexGuard};

/// Acts as a full fence towards a thread that runs [`heavy_fence`], and costs no instruction.
#[inline]
pub fn light_fence() {
    std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
}

/// The other half of [`light_fence`].
pub fn heavy_fence() {
    // Where this is refused, a buffer dropped in the same instant as its pool may stay pinned.
    #[cfg(target_os = "linux")]
    let _ = crate::sys::sync::heavy_fence();
}

/// Takes a lock. No foreign code runs under one, so only a fault of ours can have poisoned it.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("the pinned pool's records are sound")
}
