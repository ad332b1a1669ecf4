//! Keeps callers out of the driver once it is about to be taken down, and counts those still in.

use crate::pinned::sync::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

const SHUT: usize = 1 << (usize::BITS - 1);

/// One word holds both the count and [`SHUT`], so an entry comes wholly before or after shutting.
pub struct Gate(pub AtomicUsize);

/// The right to call the driver.
pub struct Pass<'a>(&'a Gate);

impl Gate {
    pub fn enter(&self) -> Option<Pass<'_>> {
        let before = self.0.fetch_add(1, Relaxed);
        Some(Pass(self)).filter(|_| before & SHUT == 0)
    }

    pub fn shut(&self) {
        self.0.fetch_or(SHUT, Relaxed);
    }

    pub fn is_shut_and_empty(&self) -> bool {
        self.0.load(Acquire) == SHUT
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Release);
    }
}
