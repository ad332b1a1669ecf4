//! What is known of how one band's blocks are written, and the samples that are to tell more.
//!
//! Only small pages can be witnesses, since one byte makes a huge page look full. While a band has
//! no credit its blocks are on small pages anyway, and a few in a row are its sample. While it has,
//! a small *window* is cut into a block now and then.

use super::credit::{Credit, Mark};
use super::units::{HUGE_PAGE, MIB};
use core::ops::Range;

/// A sample has this many blocks at most. It is complete sooner once they fill a huge page.
const BLOCKS_MAX: usize = 8;

/// A band that has been found thin needs this many dense blocks in a row.
const BLOCKS_IN_DOUBT: usize = 4;

/// A look takes microseconds, a small share of the time to write this much.
const BETWEEN_LOOKS: usize = MIB;

/// A thread that asks for more has had its chance to write what it was given. Another's asking says far
/// less: it may go through many reused blocks while the first faults in one. So where a band has credit
/// to lose, so many such looks count as one.
const FULL_LOOK: usize = 8;

/// The more threads, the more looks a sample gets. After so many in vain, only one in as many asks the kernel.
const EAGER_LOOKS: usize = 8;

/// Reused memory costs nothing new, but would have gone back if the band were known to be thin. So
/// it is sampled after this much, and then each time that the total is so many times as much.
const FIRST_REUSE_SAMPLE: usize = 32 * MIB;
const REUSE_BACK_OFF: usize = 8;

/// When and to whom a sample's first part was handed out.
#[derive(Clone, Copy, Debug)]
pub struct Origin {
    /// In the heap's account.
    pub mark: Mark,
    pub thread: u32,
}

/// Addresses that were handed out on small, untouched pages.
#[derive(Clone, Debug)]
pub struct Sample {
    parts: [Range<usize>; BLOCKS_MAX],
    count: usize,
    pub is_window: bool,
    pub origin: Origin,
    /// What it vouches for in its band's account.
    mark: Mark,
    /// Its blocks are large and nothing speaks against the band, so the first to be filled decides.
    pub one_suffices: bool,
    is_complete: bool,
    /// The weight of the looks at it that were in vain, and the bytes that are to pass before the next time.
    looks: usize,
    wait: usize,
}

impl Sample {
    const EMPTY: Self = Self {
        parts: [const { 0..0 }; _],
        count: 0,
        is_window: false,
        origin: Origin { mark: Mark::LATEST, thread: 0 },
        mark: Mark::LATEST,
        one_suffices: false,
        is_complete: false,
        looks: 0,
        wait: 0,
    };

    fn is_open(&self) -> bool {
        !self.is_complete || (self.one_suffices && self.count < BLOCKS_MAX)
    }

    pub fn parts(&self) -> &[Range<usize>] {
        &self.parts[..self.count]
    }

    /// Whether this look is to ask the kernel, or only to count towards `patience`. The last ones do ask.
    pub fn is_worth_asking(&self, patience: usize) -> bool {
        let looks = self.looks / FULL_LOOK;
        looks < EAGER_LOOKS || looks.is_multiple_of(EAGER_LOOKS) || looks + 1 >= patience
    }

    /// How much a verdict of dense has seen written.
    pub fn bytes(&self) -> usize {
        self.parts()
            .iter()
            .take(if self.one_suffices { 1 } else { BLOCKS_MAX })
            .map(Range::len)
            .sum()
    }
}

/// One band's record.
#[derive(Debug)]
pub struct Habit {
    pub credit: Credit,
    /// The latest verdict was that its blocks are not written in full.
    pub is_thin: bool,
    sample: Sample,
    next_reuse_sample: usize,
}

impl Habit {
    pub const UNKNOWN: Self =
        Self { credit: Credit::NONE, is_thin: false, sample: Sample::EMPTY, next_reuse_sample: 0 };

    pub fn awaits_verdict(&self) -> bool {
        self.sample.is_complete
    }

    /// Adds a block on small, untouched pages to the sample, if that has room.
    pub fn offer(&mut self, block: Range<usize>, origin: Origin) {
        let sample = &mut self.sample;
        let stands_alone = !self.is_thin && block.len() >= HUGE_PAGE;
        if sample.count == 0 {
            (sample.one_suffices, sample.origin) = (stands_alone, origin);
        }
        if sample.is_open() && (stands_alone || !sample.one_suffices) {
            sample.parts[sample.count] = block;
            sample.count += 1;
            let fewest = if self.is_thin { BLOCKS_IN_DOUBT } else { 1 };
            sample.is_complete = sample.count == BLOCKS_MAX
                || (sample.count >= fewest && sample.bytes() >= HUGE_PAGE);
        }
    }

    pub fn wants_blocks(&self) -> bool {
        self.sample.is_open()
    }

    /// Makes a window the sample.
    pub fn watch(&mut self, window: Range<usize>, origin: Origin) {
        let (mark, is_window) = (self.credit.mark(), true);
        self.sample =
            Sample { count: 1, is_window, origin, mark, is_complete: true, ..Sample::EMPTY };
        self.sample.parts[0] = window;
    }

    /// The bytes of reused memory in all after which a window is due.
    pub fn reuse_sample_at(&self) -> usize {
        self.next_reuse_sample.max(FIRST_REUSE_SAMPLE)
    }

    /// Whether one is due now that the total is `reused`. It is taken to be cut.
    pub fn is_reuse_sample_due(&mut self, reused: usize) -> bool {
        let is_due = reused >= self.reuse_sample_at();
        if is_due {
            self.next_reuse_sample = reused.saturating_mul(REUSE_BACK_OFF);
        }
        is_due
    }

    /// The sample, if it is time to look at it now that `bytes` more are asked for.
    pub fn due(&mut self, bytes: usize) -> Option<Sample> {
        let sample = Some(&mut self.sample).filter(|sample| sample.is_complete)?;
        sample.wait = sample.wait.saturating_sub(bytes);
        (sample.wait == 0).then(|| {
            sample.wait = BETWEEN_LOOKS;
            sample.clone()
        })
    }

    /// Takes the result of a look at `seen`, and returns the verdict if there is one. The `asker` is the thread
    /// that asks for more of this band, if any does. The blocks may still be on their way to being written,
    /// so to be thin takes more than `patience` [full](FULL_LOOK) looks.
    pub fn judge(
        &mut self,
        seen: &Sample,
        is_dense: bool,
        asker: Option<u32>,
        patience: usize,
    ) -> Option<bool> {
        if !self.sample.is_complete || self.sample.parts[0] != seen.parts[0] {
            return None;
        }
        let is_light = self.credit.is_open() && asker != Some(seen.origin.thread);
        self.sample.looks += if is_light { 1 } else { FULL_LOOK };
        match is_dense {
            true => self.credit.confirm(seen.bytes(), seen.mark),
            false if self.sample.looks > patience * FULL_LOOK => self.credit.write_off(),
            false => return None,
        }
        (self.is_thin, self.sample) = (!is_dense, Sample::EMPTY);
        Some(is_dense)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn by(thread: u32) -> Origin {
        Origin { mark: Mark::LATEST, thread }
    }

    fn look(habit: &mut Habit, is_dense: bool) -> Option<bool> {
        let sample = habit.due(8 * MIB)?;
        habit.judge(&sample, is_dense, Some(1), 2)
    }

    #[test]
    fn one_chunk_opens_credit_but_a_thin_band_needs_four() {
        let mut habit = Habit::UNKNOWN;
        habit.offer(0..8 * MIB, by(1));
        assert_eq!(look(&mut habit, true), Some(true));
        assert!(habit.credit.left() >= 8 * MIB);

        habit.watch(0..4096, by(1));
        assert_eq!([(); 3].map(|()| look(&mut habit, false)), [None, None, Some(false)]);
        assert_eq!(habit.credit.left(), 0);

        let verdicts = [(); 4].map(|()| (habit.offer(0..8 * MIB, by(1)), look(&mut habit, true)).1);
        assert_eq!(verdicts, [None, None, None, Some(true)]);
    }

    #[test]
    fn credit_outlasts_more_looks_by_threads_that_do_not_have_the_sample() {
        let looks_until_thin = |has_credit: bool, taker| {
            let mut habit = Habit::UNKNOWN;
            habit.credit.confirm(usize::from(has_credit) * MIB, Mark::LATEST);
            habit.offer(0..8 * MIB, by(taker));
            (1..100).find(|_| look(&mut habit, false).is_some())
        };
        assert_eq!(
            [(true, 7), (true, 1), (false, 7)].map(|it| looks_until_thin(it.0, it.1)),
            [17, 3, 3].map(Some)
        );
    }

    #[test]
    fn great_patience_asks_seldom_but_always_before_the_verdict() {
        let (mut habit, mut asked) = (Habit::UNKNOWN, Vec::new());
        habit.offer(0..8 * MIB, by(1));
        while let Some(sample) = habit.due(8 * MIB) {
            asked.push(sample.is_worth_asking(129));
            habit.judge(&sample, false, Some(1), 129);
        }
        assert!(asked.len() == 130 && asked[129] && asked.iter().filter(|it| **it).count() < 30);
    }

    #[test]
    fn a_late_look_at_an_earlier_sample_decides_nothing() {
        let mut habit = Habit::UNKNOWN;
        habit.offer(0..8 * MIB, by(1));
        let earlier = habit.due(MIB).unwrap();
        habit.watch(MIB..MIB + 4096, by(1));
        assert_eq!(habit.judge(&earlier, true, Some(1), 2), None);
        assert!(!habit.credit.is_open());
    }
}
