//! Sets of node and CPU numbers, laid out as the masks that the kernel's calls take.

use core::fmt;
use core::iter;

/// Nodes up to 1,024, the most that Linux can be built for.
pub type NodeSet = IdSet<16>;

/// CPUs up to 8,192, the most that Linux can be built for.
pub type CpuSet = IdSet<128>;

/// A set of numbers below `64 * WORDS`.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct IdSet<const WORDS: usize>([u64; WORDS]);

impl<const WORDS: usize> IdSet<WORDS> {
    pub const EMPTY: Self = Self([0; WORDS]);

    /// The set of one number, or of none if that is out of range.
    pub fn only(id: u32) -> Self {
        let mut set = Self::EMPTY;
        set.insert(id);
        set
    }

    /// Reads the kernel's list syntax, `0-3,8`. Spaces may surround any number or stand for a
    /// comma. `None` for any other text, and for a number that is out of range.
    pub fn parse(list: &str) -> Option<Self> {
        let mut set = Self::EMPTY;
        set.insert_list(list).then_some(set)
    }

    /// Adds a list in the syntax of [`parse`](Self::parse); false if it stops at a fault.
    pub fn insert_list(&mut self, list: &str) -> bool {
        let mut rest = list.trim_start();
        while !rest.is_empty() {
            let Some((first, last, after)) = leading_range(rest) else {
                return false;
            };
            if !(first..=last).all(|id| self.insert(id)) {
                return false;
            }
            rest = after.strip_prefix(',').unwrap_or(after).trim_start();
        }
        true
    }

    /// Adds a number; false if it is out of range.
    pub fn insert(&mut self, id: u32) -> bool {
        let word = self.0.get_mut((id / u64::BITS) as usize);
        word.map(|word| *word |= 1 << (id % u64::BITS)).is_some()
    }

    pub fn remove(&mut self, id: u32) {
        if let Some(word) = self.0.get_mut((id / u64::BITS) as usize) {
            *word &= !(1 << (id % u64::BITS));
        }
    }

    pub fn contains(&self, id: u32) -> bool {
        let word = self.0.get((id / u64::BITS) as usize);
        word.is_some_and(|word| word & (1 << (id % u64::BITS)) != 0)
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().all(|&word| word == 0)
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    /// The members, lowest first.
    pub fn iter(&self) -> impl Iterator<Item = u32> + Clone {
        self.0.iter().zip(0u32..).flat_map(|(&word, index)| {
            let mut rest = word;
            iter::from_fn(move || {
                let bit = rest.trailing_zeros();
                rest &= rest.checked_sub(1)?;
                Some(index * u64::BITS + bit)
            })
        })
    }

    pub fn first(&self) -> Option<u32> {
        self.iter().next()
    }

    pub fn intersection(&self, other: &Self) -> Self {
        let mut both = *self;
        iter::zip(&mut both.0, &other.0).for_each(|(ours, theirs)| *ours &= theirs);
        both
    }

    pub fn words(&self) -> &[u64; WORDS] {
        &self.0
    }

    pub fn words_mut(&mut self) -> &mut [u64; WORDS] {
        &mut self.0
    }
}

/// The ends of the `3` or `3-5` that starts the text, and what follows it.
fn leading_range(text: &str) -> Option<(u32, u32, &str)> {
    let (first, rest) = leading_number(text)?;
    let (last, rest) = match rest.strip_prefix('-') {
        Some(rest) => leading_number(rest.trim_start())?,
        None => (first, rest),
    };
    (first <= last).then_some((first, last, rest))
}

fn leading_number(text: &str) -> Option<(u32, &str)> {
    let (digits, rest) =
        text.split_at_checked(text.bytes().take_while(u8::is_ascii_digit).count())?;
    Some((digits.parse().ok()?, rest.trim_start()))
}

impl<const WORDS: usize> fmt::Display for IdSet<WORDS> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let mut ids = self.iter().peekable();
        while let Some(first) = ids.next() {
            let mut last = first;
            while let Some(next) = ids.next_if_eq(&(last + 1)) {
                last = next;
            }
            write!(out, "{first}")?;
            if last > first {
                write!(out, "-{last}")?;
            }
            if ids.peek().is_some() {
                out.write_str(",")?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn lists_read_however_they_are_spaced() {
        for list in ["0-3,8\n", " 0 - 3 , 8 ", "0-3 8", "8,0,1 2-3,", "0-2,1-3,8-8"] {
            assert_eq!(NodeSet::parse(list).unwrap().to_string(), "0-3,8", "{list:?}");
        }
        assert_eq!(NodeSet::parse("\n"), Some(NodeSet::EMPTY));
    }

    #[test]
    fn other_text_and_numbers_out_of_range_are_refused() {
        for list in [
            "x",
            "-1",
            "1-",
            "3-1",
            "1-2-3",
            ",",
            "1,,2",
            "1.5",
            "+1",
            "1024",
            "0-4294967295",
            "99999999999",
            "1é",
        ] {
            assert_eq!(NodeSet::parse(list), None, "{list:?}");
        }
    }

    #[test]
    fn words_are_the_kernels_mask() {
        let mut set = IdSet::<2>::parse("1,64,127").unwrap();
        assert_eq!(set.words(), &[2, 1 | 1 << 63]);
        set.words_mut()[0] = 8;
        assert_eq!(set.to_string(), "3,64,127");
        assert_eq!(set.intersection(&IdSet::parse("4-64").unwrap()).to_string(), "64");
    }

    #[test]
    fn sets_agree_with_a_model() {
        let mut rng = fastrand::Rng::with_seed(2);
        for _ in 0..200 {
            let (mut set, mut model) = (IdSet::<3>::EMPTY, BTreeSet::new());
            for _ in 0..rng.choice([0, 1, 20, 400]).unwrap() {
                let id = rng.u32(..200);
                assert_eq!(set.insert(id), id < 192);
                model.extend((id < 192).then_some(id));
            }
            assert!(set.iter().eq(model.iter().copied()));
            assert!((0..300).all(|id| set.contains(id) == model.contains(&id)));
            assert_eq!((set.len(), set.is_empty()), (model.len(), model.is_empty()));
            assert_eq!(set.first(), model.first().copied());
            assert_eq!(IdSet::parse(&set.to_string()), Some(set));
        }
    }
}
