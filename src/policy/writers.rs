//! What is known of the nodes that write the blocks of one size.

use super::units::{CHUNK_MAX, MIB};

/// So many blocks in a row show a habit. One does not: a thread often fills the input of a parallel loop.
const HABIT: u8 = 2;

/// The huge page in which two threads' parts meet lies on the wrong node for one of them, which is
/// a thirtieth of a part so long on average.
const LONG_PART: usize = 32 * MIB;

/// Where a block was found.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Found {
    /// On the node of the thread that allocated it.
    AtHome,
    /// All on one other node.
    Elsewhere,
    Spread,
}

/// How many of the latest blocks were at home, and how many on a single node.
#[derive(Clone, Copy, PartialEq, Eq, Debug, Default)]
pub struct Record {
    at_home: u8,
    undivided: u8,
    /// The very latest was not at home.
    was_away: bool,
}

impl Record {
    pub fn from_bits(bits: u32) -> Self {
        let [at_home, undivided, was_away, _] = bits.to_ne_bytes();
        Self { at_home, undivided, was_away: was_away != 0 }
    }

    pub fn bits(self) -> u32 {
        u32::from_ne_bytes([self.at_home, self.undivided, self.was_away.into(), 0])
    }

    pub fn after(self, found: Found) -> Self {
        let streak = |count: u8, goes_on: bool| if goes_on { count.saturating_add(1) } else { 0 };
        Self {
            at_home: streak(self.at_home, found == Found::AtHome),
            undivided: streak(self.undivided, found != Found::Spread),
            was_away: found != Found::AtHome,
        }
    }

    /// What to assume of a block of `size` if the kernel can't be asked. Until there is a reason not to,
    /// that is as on glibc: a chunk is reused, and a larger block is not.
    pub fn guess(self, size: usize) -> Found {
        match self.was_away {
            true if self.undivided == 0 => Found::Spread,
            false if size <= CHUNK_MAX => Found::AtHome,
            _ => Found::Elsewhere,
        }
    }

    /// Whether blocks of `size` are written on the node that allocates them. That is never
    /// assumed beyond chunks: glibc maps each such block afresh, and programs count on that.
    pub fn is_own(self, size: usize) -> bool {
        size <= CHUNK_MAX && self.at_home >= HABIT
    }

    /// Whether each is written on a single node.
    pub fn is_undivided(self) -> bool {
        self.undivided >= HABIT
    }
}

/// Whether a block of `size` is worth huge pages even if a thread on each of the `cpus` writes a part.
pub fn has_long_parts(size: usize, cpus: usize) -> bool {
    size > LONG_PART * cpus
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(findings: &[Found]) -> (bool, bool) {
        let record = findings.iter().fold(Record::default(), |record, &it| record.after(it));
        (Record::from_bits(record.bits()).is_own(8 * MIB), record.is_undivided())
    }

    #[test]
    fn trust_takes_two_blocks_in_a_row_and_is_lost_with_one() {
        use Found::*;
        assert_eq!(after(&[AtHome]), (false, false));
        assert_eq!(after(&[Spread, AtHome, AtHome]), (true, true));
        assert_eq!(after(&[AtHome, AtHome, Elsewhere]), (false, true));
        assert_eq!(after(&[AtHome, AtHome, Spread, AtHome]), (false, false));
    }

    #[test]
    fn a_guess_repeats_the_latest_finding() {
        use Found::*;
        assert_eq!([8 * MIB, 40 * MIB].map(|it| Record::default().guess(it)), [AtHome, Elsewhere]);
        for found in [AtHome, Elsewhere, Spread] {
            let record = Record::default().after(Spread).after(found);
            assert_eq!(Record::from_bits(record.bits()).guess(8 * MIB), found);
        }
    }
}
