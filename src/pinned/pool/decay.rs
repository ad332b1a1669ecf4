//! Arithmetic only: how much of a pool has been idle for long enough.
//!
//! The decay time is cut into six periods, and the pool keeps what it has needed in the last four.
//! So memory goes after two thirds of that time at the earliest, and before it is up, as in the heap.

use super::size::SMALLEST_REGION;
use std::time::Duration;

const PERIODS: u32 = 6;
const REMEMBERED: usize = 4;

/// Blocks do not pack perfectly, so one part in this many is kept on top of those that come and go.
const PACKING: usize = 8;

pub struct Decay {
    pub period: Duration,
    elapsed: Duration,
    /// The most that was in use in each period. The first is under way.
    peaks: [usize; REMEMBERED],
}

impl Decay {
    /// Starts with `pinned` bytes that count as just used.
    pub fn new(time: Duration, pinned: usize) -> Self {
        Self { period: time / PERIODS, elapsed: Duration::ZERO, peaks: [pinned; REMEMBERED] }
    }

    /// Notes the `peak` of the last `step`. At a period's end it returns the peak to provide for.
    pub fn advance(&mut self, step: Duration, peak: usize) -> Option<usize> {
        self.peaks[0] = self.peaks[0].max(peak);
        self.elapsed += step;
        if self.elapsed < self.period {
            return None;
        }
        let needed = self.peaks.into_iter().max();
        self.elapsed = (self.elapsed - self.period).min(self.period / 2);
        self.peaks.rotate_right(1);
        self.peaks[0] = 0;
        needed
    }
}

/// How much to keep pinned for a `peak`, with `used` bytes in use now.
pub fn keep(peak: usize, used: usize) -> usize {
    let passing = peak.saturating_sub(used);
    used + (passing + passing / PACKING).next_multiple_of(SMALLEST_REGION)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peak_is_forgotten_in_time_but_not_early() {
        let step = Duration::from_millis(200);
        for burst in 50..70 {
            let mut decay = Decay::new(Duration::from_secs(10), 0);
            let forgotten = (0..).find(|&at| {
                decay.advance(step, usize::from(at == burst)) == Some(0) && at >= burst
            });
            assert!((33..50).contains(&(forgotten.unwrap() - burst)), "{forgotten:?}");
        }
    }

    #[test]
    fn nothing_is_kept_beside_what_never_comes_back() {
        assert_eq!([keep(0, 0), keep(1 << 30, 1 << 30)], [0, 1 << 30]);
        assert_eq!(keep(9 << 20, 1 << 20), 11 << 20);
    }
}
