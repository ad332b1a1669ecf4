//! How much memory the helper prefaults ahead of demand.

use super::units::{FRAME, MIB};

/// A heap smaller than this has no helper.
pub const HELPER_THRESHOLD: usize = 32 * MIB;

/// This much demand calls the helper whatever the marks say, since it may raise them.
pub const NOTABLE_DEMAND: usize = 8 * MIB;

/// Demand counts half as much after this many milliseconds.
const HALF_LIFE: u64 = 500;

/// Stock is at most this share of recent growth, and so adds little to a program's peak.
const SHARE: usize = 8;

/// Enough to ride out a late wake-up of the helper, if four requests are not more.
const AMPLE: usize = 16 * MIB;

/// The recent demand for fresh memory.
#[derive(Default, Debug)]
pub struct Demand {
    recent: usize,
    halved_at: u64,
}

/// The helper is called when the stock falls under `low`, and fills it to `target` in `step`s.
#[derive(Clone, Copy, PartialEq, Eq, Debug, Default)]
pub struct Marks {
    pub low: usize,
    pub target: usize,
    pub step: usize,
}

impl Demand {
    pub fn add(&mut self, bytes: usize, now: u64) {
        let halvings = now.saturating_sub(self.halved_at) / HALF_LIFE;
        self.halved_at += halvings * HALF_LIFE;
        self.recent = (self.recent >> halvings.min(63)).saturating_add(bytes);
    }

    /// The marks for requests of about `request` bytes. Part of a request is of no use as stock.
    pub fn marks(&self, request: usize) -> Marks {
        let step = request.max(1).next_multiple_of(FRAME);
        let steps = (self.recent / SHARE).min(AMPLE.max(4 * step)) / step;
        Marks { low: (steps - steps / 4) * step, target: steps * step, step }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marks_rise_with_demand_and_fall_without_it() {
        let mut demand = Demand::default();
        demand.add(32 * MIB, 1000);
        assert_eq!(demand.marks(8 * MIB).target, 0);
        demand.add(1000 * MIB, 1100);
        assert_eq!(demand.marks(8 * MIB), Marks { low: 24 * MIB, target: 32 * MIB, step: 8 * MIB });
        assert_eq!(demand.marks(100).target, AMPLE);
        demand.add(0, 6000);
        assert_eq!(demand.marks(8 * MIB).target, 0);
    }
}
