//! How far evidence reaches.
//!
//! Huge pages and prefaulting are a loan to the program, which it repays by writing the memory. What
//! is owed has a limit, so a change of habit can waste no more than that.

use super::units::MIB;

/// The limit starts here, at a few chunks.
const FIRST_LIMIT: usize = 32 * MIB;

/// With the helper's stock and some partly used huge pages, this stays under 128 MiB.
const USUAL_LIMIT: usize = 88 * MIB;

/// Beyond that, the limit is this share of what was written. With the stock it is under an eighth.
const SHARE: usize = 12;

/// Samples come no more often than this, since each splits a huge page.
const SHORTEST_PERIOD: usize = 7 * MIB;

/// Whether so much `written` of `bytes` is dense. Huge pages then cost at most a seventh more.
pub fn is_dense(written: usize, bytes: usize) -> bool {
    written >= bytes - bytes / 8
}

/// An account of such loans.
#[derive(Clone, Copy, PartialEq, Eq, Debug, Default)]
pub struct Credit {
    /// The bytes that evidence has vouched for since it last said otherwise.
    proven: usize,
    /// The bytes lent that no evidence has vouched for yet.
    pub owed: usize,
    /// The bytes that have ever been repaid or written off.
    settled: usize,
}

/// All that an account had ever been lent at some moment. A sample repays what is left of that.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct Mark(usize);

impl Mark {
    pub const LATEST: Self = Self(usize::MAX);
}

impl Credit {
    pub const NONE: Self = Self { proven: 0, owed: 0, settled: 0 };

    pub fn is_open(self) -> bool {
        self.proven > 0
    }

    fn limit(self) -> usize {
        (2 * self.proven).clamp(FIRST_LIMIT, USUAL_LIMIT).max(self.proven / SHARE)
    }

    pub fn left(self) -> usize {
        if self.is_open() { self.limit().saturating_sub(self.owed) } else { 0 }
    }

    /// Whether it is time for a sample: early enough that the verdict comes before the credit ends.
    pub fn wants_proof(self) -> bool {
        self.owed > (self.proven / 2).clamp(SHORTEST_PERIOD, self.limit() / 4 * 3)
    }

    pub fn mark(self) -> Mark {
        Mark(self.settled + self.owed)
    }

    /// Notes that a sample of `seen` bytes from the time of `mark` was written. One that is older than a
    /// write-off says nothing.
    pub fn confirm(&mut self, seen: usize, mark: Mark) {
        if self.is_open() || mark.0 >= self.settled {
            let repaid = mark.0.saturating_sub(self.settled).min(self.owed);
            (self.owed, self.settled) = (self.owed - repaid, self.settled + repaid);
            self.proven += seen + repaid;
        }
    }

    /// Ends the credit.
    pub fn write_off(&mut self) {
        *self = Self { settled: self.settled + self.owed, ..Self::NONE };
    }
}

/// A place from zero up to `count` for the `turn`th sample. Any few turns in a row are spread over
/// the whole, so a part that is never written is soon hit.
pub fn spread(turn: usize, count: usize) -> usize {
    const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
    let fraction = !(turn as u64).wrapping_mul(GOLDEN);
    ((u128::from(fraction) * count as u128) >> 64) as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_owed_stays_within_the_bound_and_samples_stay_rare() {
        let (mut credit, mut samples) = (Credit::NONE, 0);
        assert_eq!(credit.left(), 0);
        credit.confirm(8 * MIB, Mark::LATEST);
        for written in (8 * MIB..16384 * MIB).step_by(8 * MIB) {
            assert!(credit.left() >= 8 * MIB, "no credit after {written} bytes");
            assert!(credit.owed + credit.left() + 32 * MIB <= (128 * MIB).max(written / 8));
            credit.owed += 8 * MIB;
            if credit.wants_proof() {
                credit.confirm(0, credit.mark());
                samples += 1;
            }
            assert!(written != 1024 * MIB || samples <= 20, "{samples} samples in a gibibyte");
        }
    }

    #[test]
    fn an_old_sample_repays_no_later_debt_and_reopens_nothing() {
        let mut credit = Credit::NONE;
        credit.confirm(8 * MIB, Mark::LATEST);
        credit.owed += 16 * MIB;
        let old = credit.mark();
        credit.confirm(0, old);
        credit.owed += 8 * MIB;
        credit.confirm(0, old);
        assert_eq!(credit.owed, 8 * MIB);
        credit.write_off();
        credit.confirm(4096, old);
        assert_eq!(credit.left(), 0);
    }

    #[test]
    fn three_samples_in_a_row_fall_in_both_halves() {
        assert_eq!(spread(0, 100), 99, "the end is the likeliest to be unused");
        for turn in 0..1000 {
            let halves = [0, 1, 2].map(|later| spread(turn + later, 2));
            assert!(halves.contains(&0) && halves.contains(&1));
        }
    }
}
