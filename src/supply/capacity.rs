//! What a bin may hold after a miss: `policy::bins`, applied to a thread's cache and to the quota.

use crate::cache::bin::Bin;
use crate::cache::{Cache, Guarded, quota};
use crate::policy::bins::{self, Miss, Standing, assured_capacity, is_stretched, next_capacity};
use crate::policy::class::Class;
use crate::spans::Shard;
use crate::sys::sync;

/// Gives a bin that has missed the capacity that it is due, and all of that as room. Says whether it grew.
///
/// # Safety
/// The cache is this thread's, and has `guarded` and the bin.
#[inline]
pub unsafe fn adjust(
    cache: &Cache,
    guarded: &mut Guarded,
    bin: &Bin,
    kind: Option<Class>,
    miss: Miss,
) -> bool {
    let before = bin.capacity();
    let may_stretch = |shard: &Shard| bins::may_stretch(shard.sums().held, shard.threads());
    let class =
        kind.filter(|_| cache.shard().is_some_and(may_stretch) && !sync::heavy_fence_refused());
    let is_regret = miss == Miss::Empty && bin.take_overflow() && class.is_some() && before > 0;
    let stretched = class.and_then(|class| stretched_capacity(cache, class, is_regret));
    let miss = if is_regret { Miss::Full } else { miss };
    let capacity = stretched.unwrap_or_else(|| usual_capacity(cache, kind, before, miss));
    if capacity != before {
        // SAFETY: as the caller promises.
        unsafe { cache.resize(guarded, bin, kind, capacity) };
    }
    bin.set_room(capacity);
    bin.capacity() > before
}

/// The capacity of the bin of `class` after a miss, if it is stretched then. The miss `is_regret` if the
/// bin has run empty after an overflow.
#[inline]
fn stretched_capacity(cache: &Cache, class: Class, is_regret: bool) -> Option<usize> {
    let standing = |class| {
        let bin = cache.bin(class);
        Standing { class, capacity: bin.capacity(), floods: bin.floods() }
    };
    let own = standing(class);
    let due = if is_regret { own.stretched(Class::all().map(standing)) } else { own.capacity };
    is_stretched(class, due).then_some(due)
}

/// The capacity that the quota gives any other bin after a miss at `present`.
#[inline]
fn usual_capacity(cache: &Cache, kind: Option<Class>, present: usize, miss: Miss) -> usize {
    let present = if kind.is_some_and(|class| is_stretched(class, present)) { 0 } else { present };
    let wanted = next_capacity(kind, present, miss, !sync::heavy_fence_refused()).max(present);
    match kind {
        Some(class) if !cache.share.allows(Cache::weight(kind, wanted - present)) => {
            let kept = if cache.share.allows(0) { present } else { present / 2 };
            kept.max(assured_capacity(class, quota::heap_per_thread())).min(wanted)
        }
        _ => wanted,
    }
}
