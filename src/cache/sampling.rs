//! Picks the blocks that a heap profile samples, at no cost to a hit in a bin.
//!
//! What a thread allocates is cut into windows of the sampling interval, and one point is drawn at
//! random in each. Every byte so has the same chance, whatever rhythm the program has, and a run of
//! blocks from one place is measured to within a window.
//!
//! A bin counts its pops anyway, and fails one at the end of each lap. Each class therefore has its
//! own windows, and a lap is cut short so that it ends on the pop that is to be sampled.

use super::bin::{Bin, LAP};
use crate::policy::class::Class;
use core::hash::{BuildHasher, BuildHasherDefault};
use core::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::hash::DefaultHasher;

/// The way to the next point, in bytes or in blocks. One thread uses it at a time.
struct Countdown {
    /// The interval that it was started for, or zero.
    interval: AtomicUsize,
    /// How far off the next point is. At least one.
    wait: AtomicUsize,
    /// How much of that point's window lies behind it.
    rest: AtomicUsize,
}

/// A cache's part in sampling. All zeroes has not started.
pub struct Sampling {
    classes: [Countdown; Class::COUNT],
    /// The pops that its bins have counted although they never happened.
    pub skipped: AtomicU64,
}

impl Countdown {
    const fn new() -> Self {
        Self { interval: AtomicUsize::new(0), wait: AtomicUsize::new(0), rest: AtomicUsize::new(0) }
    }

    fn is_for(&self, interval: usize) -> bool {
        self.interval.load(Relaxed) == interval
    }

    fn start(&self, interval: usize, window: usize) {
        self.interval.store(interval, Relaxed);
        self.rest.store(0, Relaxed);
        self.draw(window);
    }

    /// Sets out from a point for the one in the next window.
    fn draw(&self, window: usize) {
        static DRAWS: AtomicUsize = AtomicUsize::new(0);
        let random =
            BuildHasherDefault::<DefaultHasher>::new().hash_one(DRAWS.fetch_add(1, Relaxed));
        let place = random as usize % window;
        self.wait.store(self.rest.load(Relaxed).saturating_add(place + 1), Relaxed);
        self.rest.store(window - 1 - place, Relaxed);
    }

    /// Moves on by `distance`, and returns how many points lay on the way.
    fn advance(&self, mut distance: usize, window: usize) -> usize {
        let mut points = 0;
        while let Some(beyond) = distance.checked_sub(self.wait.load(Relaxed)) {
            (distance, points) = (beyond, points + 1);
            self.draw(window);
        }
        self.wait.store(self.wait.load(Relaxed) - distance, Relaxed);
        points
    }

    /// The length of a lap after which only whole ones are left before the point.
    fn next_lap(&self) -> usize {
        (self.wait.load(Relaxed) - 1) % LAP as usize + 1
    }
}

impl Sampling {
    /// How many bytes the block of this miss stands for. It is zero unless the block is to be sampled.
    /// The cache's thread has just retreated from `bin`, which is that of `class`.
    #[inline]
    pub fn weigh_miss(&self, bin: &Bin, class: Class, interval: usize) -> usize {
        let countdown = &self.classes[class.index()];
        if countdown.is_for(interval) && bin.pops() != 0 {
            return 0;
        }
        let window = (interval / class.size()).max(1);
        let popped = if countdown.is_for(interval) {
            countdown.next_lap()
        } else {
            countdown.start(interval, window);
            1
        };
        let points = countdown.advance(popped, window);
        let skipped = bin.end_lap_after(countdown.next_lap() as u32);
        self.skipped.store(self.skipped.load(Relaxed).wrapping_add(skipped), Relaxed);
        points * window * class.size()
    }
}

/// The same for a block of `size` bytes that no bin counts.
#[inline]
pub fn weigh(size: usize, interval: usize) -> usize {
    thread_local!(static BYTES: Countdown = const { Countdown::new() });

    if size >= interval {
        return size;
    }
    BYTES.with(|countdown| {
        if !countdown.is_for(interval) {
            countdown.start(interval, interval);
        }
        countdown.advance(size, interval).saturating_mul(interval)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_window_has_one_point_and_each_place_the_same_chance() {
        let (countdown, mut by_place) = (Countdown::new(), [0; 8]);
        countdown.start(1, 8);
        for windows in 1..=40_000 {
            by_place.iter_mut().for_each(|points| *points += countdown.advance(1, 8));
            assert_eq!(by_place.iter().sum::<usize>(), windows);
        }
        assert!(by_place.iter().all(|points| points.abs_diff(5000) < 500), "{by_place:?}");
    }
}
