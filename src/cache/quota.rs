//! The one cap on what all threads' bins may hold.
//!
//! A bin's capacity is granted from it, and comes back when the bin is swept. At the cap, a thread
//! with less than an even share may still grow, and those with more shrink as they miss. Stretched bins
//! are exempt, and only threads with little of the heap have any.

use crate::policy::bins;
use crate::process::budget;
use crate::process::settings::settings;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

static GRANTED: AtomicUsize = AtomicUsize::new(0);
static EXEMPT: AtomicUsize = AtomicUsize::new(0);
static THREADS: AtomicUsize = AtomicUsize::new(0);

/// How many threads have a cache.
pub fn threads() -> usize {
    THREADS.load(Relaxed)
}

pub(super) fn count_threads(change: isize) {
    THREADS.fetch_add(change as usize, Relaxed);
}

/// The bytes of all bins' capacities.
pub fn granted() -> usize {
    GRANTED.load(Relaxed)
}

/// Those that count against the cap.
fn counted() -> usize {
    granted().saturating_sub(EXEMPT.load(Relaxed))
}

/// How many threads can run at once.
pub fn busy() -> usize {
    threads().min(settings().cpus)
}

fn cap() -> usize {
    bins::cap(budget::charged(), busy())
}

pub fn is_overdrawn() -> bool {
    counted() > cap()
}

/// The bytes of the heap outside the bins that count against the cap, for each thread.
pub fn heap_per_thread() -> usize {
    budget::charged().saturating_sub(counted()) / threads().max(1)
}

/// The bytes of a bin's capacity, and those of them that are exempt.
pub(super) struct Weight {
    pub bytes: usize,
    pub exempt: usize,
}

/// One cache's part. It changes under the cache's lock.
pub struct Share {
    bytes: AtomicUsize,
    exempt: AtomicUsize,
}

impl Share {
    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    /// Whether the cache may have its present share and so many bytes `more`.
    #[inline]
    pub fn allows(&self, more: usize) -> bool {
        let own = self.bytes() - self.exempt.load(Relaxed);
        counted() + more <= cap() || own + more <= cap() / threads().max(1)
    }

    /// Follows a bin's capacity from the weight `before` to that `after`.
    pub(super) fn change(&self, before: Weight, after: Weight) {
        let shift = |own: &AtomicUsize, all: &AtomicUsize, before: usize, after: usize| {
            if before != after {
                own.store(own.load(Relaxed) + after - before, Relaxed);
                all.fetch_add(after.wrapping_sub(before), Relaxed);
            }
        };
        shift(&self.bytes, &GRANTED, before.bytes, after.bytes);
        shift(&self.exempt, &EXEMPT, before.exempt, after.exempt);
    }
}
