//! One thread's small blocks of one pool.
//!
//! The pool holds every cache too. So it can raid that of a thread that sleeps or has ended, and a
//! thread has nothing to do, and no driver to call, when it ends.

use super::shelf::Shelf;
use super::size::{self, CLASSES};
use crate::pinned::lanes::lane::{BATCH_BYTES, BATCH_ITEMS};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

#[repr(align(128))]
pub struct Cache<T> {
    pub shelf: Shelf<T, CLASSES>,
    /// The allocations that the shelf has served. Only the owner writes it.
    pub hits: AtomicU64,
    /// The identity of the pool.
    pub pool: u64,
}

/// How many blocks of a size a thread keeps: a batch that comes back from a stream just fits.
pub fn depth(size: usize) -> usize {
    BATCH_BYTES.div_ceil(size).min(BATCH_ITEMS)
}

impl<T: Send> Cache<T> {
    pub fn new(pool: u64) -> Self {
        let shelf = Shelf::new(|class| depth(size::of_class(class)));
        Self { shelf, hits: AtomicU64::new(0), pool }
    }

    #[inline]
    pub fn pop(&self, class: usize) -> Option<Box<T>> {
        let block = self.shelf.pop(class)?;
        self.hits.store(self.hits.load(Relaxed) + 1, Relaxed);
        Some(block)
    }

    /// The bytes on the shelf.
    pub fn bytes(&self) -> usize {
        (0..CLASSES).map(|class| self.shelf.count(class) * size::of_class(class)).sum()
    }
}
