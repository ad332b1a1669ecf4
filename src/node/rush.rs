//! A rush: every CPU of an arena has a worker that is growing the heap by chunks.
//!
//! No CPU is then free to prefault on, so the helper stands back. Where there is one node, nor do the
//! workers prefault: a huge page that is zeroed at its first write is still in the CPU's caches for
//! the rest, and takes the same one fault.

use core::sync::atomic::{AtomicU16, AtomicU64, Ordering::Relaxed};

/// Workers are counted over this many milliseconds: a few time slices.
const WINDOW: u64 = 8;

/// So many workers are a rush on any machine, since they are far more than a helper can supply.
const WORKERS_MAX: usize = 32;

/// Workers that run at once keep taking over from each other. Those that take turns do so seldom.
const CHANGES_MIN: u64 = 6;

/// The fields are not updated together. A torn update starts or ends a rush a little off its time.
#[derive(Default)]
pub struct Rush {
    window: AtomicU64,
    /// A bit for the shard of each worker in this window.
    workers: AtomicU64,
    /// The latest worker's shard, and how often that has changed in this window.
    latest: AtomicU16,
    changes: AtomicU64,
    until: AtomicU64,
}

impl Rush {
    /// Counts a worker that has found no resident pages for a chunk.
    pub fn join(&self, shard: u16, cpus: usize, now: u64) {
        if self.window.swap(now / WINDOW, Relaxed) != now / WINDOW {
            self.workers.store(0, Relaxed);
            self.changes.store(0, Relaxed);
        }
        let bit = 1 << (shard % 64);
        let workers = (self.workers.fetch_or(bit, Relaxed) | bit).count_ones() as usize;
        if self.latest.swap(shard, Relaxed) != shard
            && self.changes.fetch_add(1, Relaxed) + 1 >= CHANGES_MIN
            && workers >= cpus.min(WORKERS_MAX)
        {
            self.until.store(now + 2 * WINDOW, Relaxed);
        }
    }

    pub fn is_on(&self, now: u64) -> bool {
        now < self.until.load(Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// After 40 chunks, `apart` milliseconds from each other, in turns of `turn` chunks.
    fn is_a_rush(workers: u64, cpus: usize, turn: u64, apart: f64) -> bool {
        let (rush, time) = (Rush::default(), |chunk| 1000 + (chunk as f64 * apart) as u64);
        (0..40).for_each(|chunk| rush.join((chunk / turn % workers) as u16, cpus, time(chunk)));
        assert!(!rush.is_on(time(40) + 2 * WINDOW));
        rush.is_on(time(40))
    }

    #[test]
    fn it_takes_a_busy_worker_for_each_cpu() {
        assert!(is_a_rush(2, 2, 1, 0.5) && is_a_rush(16, 16, 1, 0.1) && is_a_rush(40, 128, 1, 0.1));
        assert!(!is_a_rush(1, 1, 1, 0.5), "one worker");
        assert!(!is_a_rush(3, 4, 1, 0.5), "a CPU is free");
        assert!(!is_a_rush(2, 2, 8, 0.5), "they take turns");
        assert!(!is_a_rush(2, 2, 1, 3.0), "they seldom allocate");
    }
}
