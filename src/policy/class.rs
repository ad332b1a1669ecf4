//! Size classes of small blocks: steps of 8 bytes up to 128, then eight to each doubling.
//!
//! A size that is a multiple of a power of two falls in a class that is one too. Spans start on a
//! page, so rounding a size up to its alignment is all that alignment up to a page takes.

use super::units::{KIB, PAGE, Pages, SMALL_MAX};
use core::alloc::Layout;

/// A size class.
#[derive(Clone, Copy, PartialEq, Eq, Debug, Default)]
pub struct Class(u8);

/// The offset of a block's last byte, once its size is rounded up to its alignment.
#[inline(always)]
const fn last_byte(layout: Layout) -> usize {
    layout.size().wrapping_sub(1) | (layout.align() - 1)
}

/// Nearly all blocks are no larger than this. A table gives their class.
pub const TINY_MAX: usize = KIB;

const BY_EIGHTHS: [Class; TINY_MAX / 8] = {
    let (mut table, mut eighth) = ([Class(0); TINY_MAX / 8], 0);
    while eighth < table.len() {
        table[eighth] = Class::of_last_byte(eighth * 8);
        eighth += 1;
    }
    table
};

/// No class has longer spans.
pub const SPAN_PAGES_MAX: usize = 15;

/// What is worked out ahead for each class.
#[derive(Clone, Copy)]
struct Shape {
    size: u32,
    reciprocal: u32,
    span_pages: u16,
    span_blocks: u16,
}

impl Shape {
    const fn of(class: usize) -> Self {
        let size = if class < 8 { 8 * (class + 1) } else { (class % 8 + 9) << (class / 8 + 2) };
        // A span holds enough blocks to make taking it from the arena rare, and wastes little
        // of itself. Beyond that, smaller is better: one block keeps a whole span.
        let (fewest, wasted_share) = if size <= 4 * KIB { (8, 16) } else { (1, 16) };
        let mut span = PAGE;
        while span / size < fewest || span % size > span / wasted_share {
            span += PAGE;
        }
        assert!(span <= SPAN_PAGES_MAX * PAGE);
        Self {
            size: size as u32,
            reciprocal: (1_u64 << 32).div_ceil(size as u64) as u32,
            span_pages: (span / PAGE) as u16,
            span_blocks: (span / size) as u16,
        }
    }
}

/// With an entry for any byte, a look-up needs no check.
const SHAPES: [Shape; 256] = {
    let (mut table, mut class) = ([Shape::of(0); _], 0);
    while class < Class::COUNT {
        table[class] = Shape::of(class);
        class += 1;
    }
    table
};

impl Class {
    pub const COUNT: usize = Self::of_last_byte(SMALL_MAX - 1).0 as usize + 1;

    #[inline(always)]
    const fn of_last_byte(offset: usize) -> Self {
        let shift = (offset | 64).ilog2() as usize - 3;
        Self(((offset >> shift) + 8 * (shift - 3)) as u8)
    }

    /// The class of a small block, or `None` for a large one.
    #[inline(always)]
    pub const fn of(layout: Layout) -> Option<Self> {
        let last = last_byte(layout);
        if last < TINY_MAX {
            Self::of_tiny(layout)
        } else if last < SMALL_MAX && layout.align() <= PAGE {
            Some(Self::of_last_byte(last))
        } else {
            None
        }
    }

    /// The class of a block of up to [`TINY_MAX`].
    #[inline(always)]
    pub const fn of_tiny(layout: Layout) -> Option<Self> {
        let last = last_byte(layout);
        if last < TINY_MAX { Some(BY_EIGHTHS[last / 8]) } else { None }
    }

    #[inline(always)]
    pub const fn from_index(index: usize) -> Option<Self> {
        if index < Self::COUNT { Some(Self(index as u8)) } else { None }
    }

    pub fn all() -> impl Iterator<Item = Self> {
        (0..Self::COUNT as u8).map(Self)
    }

    /// Always less than [`Self::COUNT`].
    #[inline(always)]
    pub const fn index(self) -> usize {
        self.0 as usize
    }

    #[inline]
    pub const fn size(self) -> usize {
        SHAPES[self.index()].size as usize
    }

    pub const fn span_pages(self) -> Pages {
        Pages(SHAPES[self.index()].span_pages as usize)
    }

    pub const fn span_blocks(self) -> usize {
        SHAPES[self.index()].span_blocks as usize
    }

    /// A block's offset in its span, times this and shifted right by 32, is its number.
    pub const fn reciprocal(self) -> u32 {
        SHAPES[self.index()].reciprocal
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn class(size: usize, align: usize) -> Option<Class> {
        Class::of(Layout::from_size_align(size, align).unwrap())
    }

    #[test]
    fn every_size_gets_the_tightest_class_within_an_eighth() {
        for size in 1..=SMALL_MAX {
            let found = class(size, 1).unwrap();
            assert!(found.size() >= size);
            assert!(found.0 == 0 || Class(found.0 - 1).size() < size);
            assert!(size <= 128 || found.size() - size <= size / 8);
        }
        assert_eq!(class(SMALL_MAX + 1, 1), None);
    }

    #[test]
    fn a_class_keeps_the_alignment_asked_for() {
        for align in (0..=PAGE.ilog2()).map(|shift| 1 << shift) {
            for size in (1..=SMALL_MAX).step_by(7) {
                assert_eq!(class(size, align).unwrap().size() % align, 0);
            }
        }
        assert_eq!(class(1, 2 * PAGE), None);
    }

    #[test]
    fn reciprocals_number_every_block() {
        for class in Class::all() {
            assert!(class.span_blocks() * class.size() <= class.span_pages().bytes());
            for block in 0..class.span_blocks() {
                assert_eq!((block * class.size() * class.reciprocal() as usize) >> 32, block);
            }
        }
    }
}
