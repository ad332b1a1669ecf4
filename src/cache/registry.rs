//! The list of all caches.
//!
//! Caches are never freed. One whose thread has ended waits for the next thread. A few of those stay
//! *warm*: they keep their tiny blocks, as the cache of a sleeping thread would, and are swept like
//! one. So threads that come and go neither fill nor empty bins.

use super::record::Cache;
use crate::process::permanent::{self, Link};
use crate::sys::lock::{Hold, Lock};
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// A warm cache holds a few mebibytes at most.
const WARM_MAX: usize = 4;

static ALL: Link<Cache> = Link::new();
static COUNT: AtomicUsize = AtomicUsize::new(0);
static WARM: Link<Cache> = Link::new();
static EMPTIED: Link<Cache> = Link::new();
/// How many caches are warm or about to be.
static WARM_COUNT: AtomicUsize = AtomicUsize::new(0);
/// The last cache that [`next_in_turn`] gave.
static CURSOR: Link<Cache> = Link::new();
static REGISTRY: Lock<()> = Lock::new(());

/// Every cache, in use or not.
pub fn caches() -> impl Iterator<Item = &'static Cache> {
    ALL.chain(|cache| &cache.next)
}

/// Visits every lock of this layer, in the order in which they are taken.
pub fn each_lock(mut visit: impl FnMut(&'static dyn Hold)) {
    visit(&REGISTRY);
    caches().for_each(|cache| visit(&cache.lock));
}

/// How many caches there are, unless one is vacant.
pub(super) fn count_if_all_taken() -> Option<usize> {
    WARM.get().or_else(|| EMPTIED.get()).is_none().then(|| COUNT.load(Relaxed))
}

/// Each call gives another cache, round and round.
pub(super) fn next_in_turn() -> Option<&'static Cache> {
    CURSOR
        .get()
        .and_then(|last| last.next.get())
        .or_else(|| ALL.get())
        .inspect(|next| CURSOR.set(next))
}

pub(super) fn take_warm() -> Option<&'static Cache> {
    let _guard = REGISTRY.lock();
    WARM.take_first(|cache| &cache.next_vacant).inspect(|_| _ = WARM_COUNT.fetch_sub(1, Relaxed))
}

/// Takes a cache that holds nothing, or makes one.
pub(super) fn take_empty() -> Option<&'static Cache> {
    let _guard = REGISTRY.lock();
    EMPTIED.take_first(|cache| &cache.next_vacant).or_else(|| {
        // SAFETY: all zeroes is a cache that nobody uses.
        let cache: &Cache = unsafe { permanent::zeroed() }?;
        ALL.prepend(cache, |cache| &cache.next);
        COUNT.fetch_add(1, Relaxed);
        Some(cache)
    })
}

/// Books the place of a warm cache, if there is one left.
pub(super) fn book_warm() -> bool {
    WARM_COUNT
        .fetch_update(Relaxed, Relaxed, |count| (count < WARM_MAX).then_some(count + 1))
        .is_ok()
}

pub(super) fn give_back(cache: &'static Cache, is_warm: bool) {
    let _guard = REGISTRY.lock();
    if is_warm { &WARM } else { &EMPTIED }.prepend(cache, |cache| &cache.next_vacant);
}
