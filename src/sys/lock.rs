//! A futex lock that is valid as zeroed memory and can be held across `fork`.
//!
//! Other libraries' fork handlers may allocate while ours holds every lock. That thread is then
//! alone in the heap and between two operations, so it passes through the locks that it holds.

use crate::sys::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sys::sync::{AtomicU32, SPINS, is_forking, wait, wake};
use core::cell::UnsafeCell;
use core::ops::{Deref, DerefMut};

const OPEN: u32 = 0;
const HELD: u32 = 1;
const AWAITED: u32 = 2;

/// Guards a `T`.
#[derive(Default)]
#[repr(C)]
pub struct Lock<T> {
    state: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: the lock lets one thread at a time reach the value.
unsafe impl<T: Send> Sync for Lock<T> {}

impl Lock<()> {
    /// A lock that guards a task rather than a value, in the given state word.
    pub const fn with_state(state: AtomicU32) -> Self {
        Self { state, value: UnsafeCell::new(()) }
    }
}

impl<T> Lock<T> {
    #[inline]
    pub fn lock(&self) -> Guard<'_, T> {
        self.try_lock().unwrap_or_else(|| Guard { lock: self, unlocks: self.contend() })
    }

    #[inline]
    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        let taken = self.state.compare_exchange(OPEN, HELD, Acquire, Relaxed).is_ok();
        taken.then(|| Guard { lock: self, unlocks: true })
    }

    /// Waits for the lock. Returns false if this thread holds it already, for a `fork`.
    #[cold]
    fn contend(&self) -> bool {
        if is_forking() {
            return false;
        }
        for _ in 0..SPINS {
            core::hint::spin_loop();
            if self.state.load(Relaxed) == OPEN
                && self.state.compare_exchange(OPEN, HELD, Acquire, Relaxed).is_ok()
            {
                return true;
            }
        }
        while self.state.swap(AWAITED, Acquire) != OPEN {
            wait(&self.state, AWAITED, None);
        }
        true
    }
}

/// A lock of any type, as the fork handlers see it.
pub trait Hold {
    /// Takes the lock without a guard.
    fn hold(&self);

    /// Opens the lock, whether or not it is held.
    ///
    /// # Safety
    /// No other thread holds it, and this one has no guard for it.
    unsafe fn open(&self);
}

impl<T> Hold for Lock<T> {
    fn hold(&self) {
        core::mem::forget(self.lock());
    }

    #[inline]
    unsafe fn open(&self) {
        if self.state.swap(OPEN, Release) == AWAITED {
            wake(&self.state);
        }
    }
}

/// Access to the value of a [`Lock`], until it is dropped.
pub struct Guard<'a, T> {
    lock: &'a Lock<T>,
    unlocks: bool,
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: this thread holds the lock, and the heap never takes a lock twice.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as in `deref`.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        if self.unlocks {
            // SAFETY: this guard took the lock, and ends here.
            unsafe { self.lock.open() }
        }
    }
}
