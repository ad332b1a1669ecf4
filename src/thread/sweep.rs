//! Takes free blocks back from threads' caches, whether those threads run or sleep.
//!
//! Chunks are simply swapped out. Bins are closed in one pass over the caches and emptied in a
//! second, so that one heavy fence serves them all and no owner waits for it. Where the kernel
//! refuses the fence, a bin's blocks stay until its owner uses it again or ends.

use crate::node::{Arena, budget};
use crate::policy::class::Class;
use crate::policy::units::{CHUNK_MAX, FRAME, KIB};
use crate::sys::lock::{Hold, Lock};
use crate::sys::sync::{self, AtomicU32, AtomicUsize, Ordering::Relaxed};
use crate::thread::bin::Bin;
use crate::thread::cache::Cache;
use crate::thread::life::caches;

/// Held throughout a sweep of bins. A second sweeper could close a bin after the first one's fence.
static SWEEPING: Lock<()> = Lock::with_state(AtomicU32::new(0));

pub(super) fn lock() -> &'static dyn Hold {
    &SWEEPING
}

/// Empties the bins that `pick` selects, and says whether that freed anything.
fn sweep_bins(_sweeping: &(), pick: impl Fn(&Cache, &Bin, Option<Class>) -> bool) -> bool {
    let holds_closed =
        |cache: &Cache| cache.all_bins().any(|(bin, _)| !bin.is_open() && bin.len() > 0);
    let mut found = false;
    for cache in caches() {
        let guard = cache.lock.lock();
        let picked =
            cache.all_bins().filter(|&(bin, class)| bin.is_open() && pick(cache, bin, class));
        picked.for_each(|(bin, _)| bin.close());
        drop(guard);
        found = found || holds_closed(cache);
    }
    if !found || !sync::heavy_fence() {
        return false;
    }
    for cache in caches().filter(|cache| holds_closed(cache)) {
        // SAFETY: other sweepers are shut out, so only owners have closed bins since the fence.
        unsafe { cache.sweep_closed_bins() };
    }
    true
}

/// Takes what threads of `arena` hold idle, before it grows by `bytes`. Says whether there was any.
pub(super) fn before_growth(arena: &Arena, bytes: usize) -> bool {
    /// Bytes of growth since bins were last looked at.
    static GROWN: AtomicUsize = AtomicUsize::new(0);
    /// A bin with less is not worth its owner's next miss.
    const WORTH_TAKING: usize = 32 * KIB;

    // With most of the request free already, one cached block in the middle of those pages would cost
    // a whole second copy of them.
    if bytes > CHUNK_MAX && arena.total(|totals| &totals.idle) >= bytes / 2 {
        everything();
        return true;
    }
    let is_here = |cache: &Cache| cache.arena().is_some_and(|home| core::ptr::eq(home, arena));
    let mut found = caches().filter(|cache| is_here(cache) && cache.release_chunks()).count() > 0;
    // Looking at bins takes time in proportion to the threads, so it keeps pace with the heap's size.
    // A span counts as a quarter of the frame that it may well make resident.
    let due = GROWN.fetch_add(bytes.max(FRAME / 4), Relaxed) >= budget::negligible();
    if due && let Some(sweeping) = SWEEPING.try_lock() {
        GROWN.store(0, Relaxed);
        let is_hoard = |cache: &Cache, bin: &Bin, class| {
            cache.bytes_in(bin, class) >= WORTH_TAKING && bin.was_idle()
        };
        found |= sweep_bins(&sweeping, is_hoard) && arena.release_spares();
    }
    found
}

fn sweep_all(pick: fn(&Bin) -> bool) {
    for cache in caches().filter(|cache| !cache.slots.are_spent()) {
        cache.slots.close();
        cache.release_chunks();
    }
    sweep_bins(&SWEEPING.lock(), |_, bin, _| pick(bin));
    for arena in Arena::all() {
        arena.clear_trays();
        arena.release_spares();
    }
}

/// Takes every chunk, and the bins that have not been used since the last call.
pub fn idle() {
    sweep_all(Bin::was_idle);
}

/// Takes everything.
pub fn everything() {
    Cache::empty_own();
    sweep_all(|_| true);
}

/// Whether the caches hold nothing to take, and can get nothing without announcing it.
pub fn is_finished() -> bool {
    let can_sweep = !sync::heavy_fence_refused();
    let is_spent = |(bin, _): (&Bin, _)| !bin.is_open() && (bin.len() == 0 || !can_sweep);
    caches().all(|cache| cache.slots.are_spent() && cache.all_bins().all(is_spent))
        && Arena::all().all(|arena| arena.bytes_on_trays() + arena.spare_bytes() == 0)
}
