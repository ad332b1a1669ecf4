//! The latency of single calls to an allocator.
//!
//! [`Timed`] wraps the allocator in a build of its own, so the builds that are timed as a whole
//! carry no trace of it. Each figure includes one reading of the clock, some tens of nanoseconds.

use std::alloc::{GlobalAlloc, Layout};
use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// A thread's first calls are all timed: some workloads make only a few.
const ALL_UNTIL: u64 = 4096;

/// After those, one call in this many is timed and stands for the rest. It is prime, so that it
/// does not fall into step with a loop or with an allocator's batches.
const ONE_IN: u64 = 17;

/// A bucket is 1/16 of a doubling, so a figure is within about 6%.
const STEP_BITS: u32 = 4;
const BUCKETS: usize = 64 << STEP_BITS;

/// Threads count in different histograms, so that they seldom share a cache line.
const SHARDS: usize = 64;

static COUNTS: [[AtomicU64; BUCKETS]; SHARDS] =
    [const { [const { AtomicU64::new(0) }; BUCKETS] }; SHARDS];
static THREADS: AtomicUsize = AtomicUsize::new(0);
static SAMPLING: AtomicBool = AtomicBool::new(false);
static EVERY_CALL: AtomicBool = AtomicBool::new(false);

thread_local! {
    static CALLS: Cell<u64> = const { Cell::new(0) };
    static SHARD: usize = THREADS.fetch_add(1, Relaxed) % SHARDS;
}

/// An allocator whose calls are timed.
pub struct Timed<A>(pub A);

// SAFETY: every call is passed on unchanged, and the timing neither allocates nor unwinds.
unsafe impl<A: GlobalAlloc> GlobalAlloc for Timed<A> {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps the same contract.
        time(|| unsafe { self.0.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps the same contract.
        time(|| unsafe { self.0.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller keeps the same contract.
        time(|| unsafe { self.0.realloc(block, layout, size) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller keeps the same contract.
        time(|| unsafe { self.0.dealloc(block, layout) })
    }
}

fn time<T>(call: impl FnOnce() -> T) -> T {
    let weight = match CALLS.replace(CALLS.get() + 1) {
        _ if !SAMPLING.load(Relaxed) => return call(),
        calls if calls < ALL_UNTIL || EVERY_CALL.load(Relaxed) => 1,
        calls if calls % ONE_IN == 0 => ONE_IN,
        _ => return call(),
    };
    let start = Instant::now();
    let result = call();
    let bucket = bucket(start.elapsed().as_nanos() as u64);
    SHARD.with(|&shard| COUNTS[shard][bucket].fetch_add(weight, Relaxed));
    result
}

/// Counts the calls that any thread makes while `work` runs.
pub(crate) fn sampled<T>(work: impl FnOnce() -> T) -> T {
    SAMPLING.store(true, Relaxed);
    let result = work();
    SAMPLING.store(false, Relaxed);
    result
}

/// Leaves no call out, so that the longest is known.
pub(crate) fn time_every_call() {
    EVERY_CALL.store(true, Relaxed);
}

/// The time within which 99.9% of calls returned, if any were timed, and that of the longest, if
/// all were.
pub(crate) fn figures() -> Vec<(&'static str, f64)> {
    if THREADS.load(Relaxed) == 0 {
        return Vec::new();
    }
    let count = |bucket: usize| COUNTS.iter().map(|shard| shard[bucket].load(Relaxed)).sum();
    let counts: Vec<u64> = (0..BUCKETS).map(count).collect();
    let longest = counts.iter().rposition(|&count| count > 0).filter(|_| EVERY_CALL.load(Relaxed));
    let buckets = [("p999_seconds", Some(bucket_of_p999(&counts))), ("longest_seconds", longest)];
    let seconds = |bucket| Duration::from_nanos(lower_bound(bucket)).as_secs_f64();
    buckets.into_iter().filter_map(|(name, bucket)| Some((name, seconds(bucket?)))).collect()
}

fn bucket_of_p999(counts: &[u64]) -> usize {
    let allowed = counts.iter().sum::<u64>() / 1000;
    let mut slower = 0;
    let too_many = |count: &u64| {
        slower += count;
        slower > allowed
    };
    counts.iter().rposition(too_many).unwrap_or(0)
}

fn bucket(nanos: u64) -> usize {
    let shift = (nanos | 1).ilog2().saturating_sub(STEP_BITS);
    ((shift as usize) << STEP_BITS) + (nanos >> shift) as usize
}

fn lower_bound(bucket: usize) -> u64 {
    let shift = (bucket >> STEP_BITS).saturating_sub(1);
    ((bucket - (shift << STEP_BITS)) as u64) << shift
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_is_within_a_sixteenth_of_its_times() {
        for nanos in (0..5000).chain([1 << 30, u64::MAX]) {
            assert!(bucket(nanos) < BUCKETS);
            assert!(nanos - lower_bound(bucket(nanos)) <= nanos / 16, "{nanos}");
        }
    }

    #[test]
    fn one_call_in_a_thousand_may_be_slower() {
        assert_eq!(bucket_of_p999(&[0, 999, 0, 1]), 1);
        assert_eq!(bucket_of_p999(&[0, 998, 0, 2]), 3);
        assert_eq!(bucket_of_p999(&[0, 127, 1, 0]), 2);
    }
}
