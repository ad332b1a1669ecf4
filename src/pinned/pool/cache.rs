//! Each thread's cache of small blocks, one for each pool that the thread uses.
//!
//! The pool holds every cache too. So it can raid that of a thread that sleeps or has ended, and a
//! thread has nothing to do, and no driver to call, when it ends.

use super::block::{Block, Header};
use super::central::Central;
use super::shelf::{Pushed, Shelf};
use super::size::{self, CLASSES};
use crate::pinned::lanes::lane::{BATCH_BYTES, BATCH_ITEMS};
use std::cell::{Cell, RefCell};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

#[repr(align(128))]
pub struct Cache {
    pub shelf: Shelf<Header, CLASSES>,
    /// The allocations that the shelf has served. Only the owner writes it.
    pub hits: AtomicU64,
    pool: u64,
}

/// How many blocks of a size a thread keeps: a batch that comes back from a stream just fits.
pub fn depth(size: usize) -> usize {
    BATCH_BYTES.div_ceil(size).min(BATCH_ITEMS)
}

/// This thread's caches.
struct Caches(RefCell<Vec<Arc<Cache>>>);

impl Drop for Caches {
    fn drop(&mut self) {
        LATEST.set(NONE);
    }
}

/// No pool has the identity zero.
const NONE: (u64, *const Cache) = (0, ptr::null());

thread_local! {
    static CACHES: Caches = const { Caches(RefCell::new(Vec::new())) };
    /// The pool that this thread used last, and its member of `CACHES`.
    static LATEST: Cell<(u64, *const Cache)> = const { Cell::new(NONE) };
}

impl Cache {
    /// This thread's cache for `pool`, unless the thread is ending or the pool has been dropped.
    pub fn of(pool: &Central) -> Option<Arc<Self>> {
        let find_or_add = |Caches(caches): &Caches| {
            let mut caches = caches.borrow_mut();
            LATEST.set(NONE);
            caches.retain(|cache| !cache.shelf.is_closed());
            let known = caches.iter().find(|cache| cache.pool == pool.id).cloned();
            let cache = known.or_else(|| {
                let shelf = Shelf::new(|class| depth(size::of_class(class)));
                let cache = Arc::new(Self { shelf, hits: AtomicU64::new(0), pool: pool.id });
                pool.enrol(&cache).then(|| caches.push(cache.clone()))?;
                Some(cache)
            })?;
            LATEST.set((pool.id, Arc::as_ptr(&cache)));
            Some(cache)
        };
        CACHES.try_with(find_or_add).ok()?
    }

    #[inline]
    pub fn pop(&self, class: usize) -> Option<Block> {
        let block = self.shelf.pop(class)?;
        self.hits.store(self.hits.load(Relaxed) + 1, Relaxed);
        Some(block)
    }

    /// The bytes on the shelf.
    pub fn bytes(&self) -> usize {
        (0..CLASSES).map(|class| self.shelf.count(class) * size::of_class(class)).sum()
    }
}

/// The fast path of allocation.
#[inline]
pub fn take(pool: &Central, size: usize) -> Option<Block> {
    let class = size::class(size)?;
    let (latest, cache) = LATEST.get();
    // SAFETY: `LATEST` is cleared before its cache leaves `CACHES`, which `pop` does not touch.
    (latest == pool.id).then(|| unsafe { &*cache }.pop(class))?
}

/// Frees a block that no copy is using. It never calls the device.
#[inline]
pub fn free(block: Block) {
    let (latest, cache) = LATEST.get();
    match size::class(block.size) {
        Some(class) if latest == block.pool.id => {
            // SAFETY: as in `take`.
            match unsafe { &*cache }.shelf.push(class, block) {
                Pushed::Kept => {}
                // SAFETY: as in `take`; the reference ends before anything else is called.
                Pushed::TooLate => free_all(unsafe { &*cache }.shelf.raid().collect()),
                Pushed::Full(block) => free_slowly(block),
            }
        }
        _ => free_slowly(block),
    }
}

#[cold]
fn free_slowly(block: Block) {
    let pool = block.pool.clone();
    let Some((class, cache)) = size::class(block.size).and_then(|it| Some((it, Cache::of(&pool)?)))
    else {
        return pool.give([block]);
    };
    match cache.shelf.push(class, block) {
        Pushed::Kept => {}
        Pushed::TooLate => pool.give(cache.shelf.raid()),
        Pushed::Full(block) => {
            let half = depth(block.size) / 2;
            let surplus = std::iter::from_fn(|| cache.shelf.pop(class)).take(half);
            pool.give(surplus.chain([block]));
        }
    }
}

/// Frees blocks of one pool past the cache.
#[cold]
fn free_all(blocks: Vec<Block>) {
    if let Some(pool) = blocks.first().map(|block| block.pool.clone()) {
        pool.give(blocks);
    }
}
