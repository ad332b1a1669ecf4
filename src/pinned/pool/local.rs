//! The fast paths: this thread's caches, one for each pool that it uses.

use super::cache::depth;
use super::central::{Block, Cache, Central};
use super::shelf::Pushed;
use super::size;
use std::cell::{Cell, RefCell};
use std::ptr;
use std::sync::Arc;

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

/// This thread's cache for `pool`, unless the thread is ending or the pool has been dropped.
pub fn cache(pool: &Central) -> Option<Arc<Cache>> {
    let find_or_add = |Caches(caches): &Caches| {
        let mut caches = caches.borrow_mut();
        LATEST.set(NONE);
        caches.retain(|cache| !cache.shelf.is_closed());
        let known = caches.iter().find(|cache| cache.pool == pool.id).cloned();
        let cache = known.or_else(|| {
            let cache = Arc::new(Cache::new(pool.id));
            pool.enrol(&cache).then(|| caches.push(cache.clone()))?;
            Some(cache)
        })?;
        LATEST.set((pool.id, Arc::as_ptr(&cache)));
        Some(cache)
    };
    CACHES.try_with(find_or_add).ok()?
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
    let Some((class, cache)) = size::class(block.size).and_then(|it| Some((it, cache(&pool)?)))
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
