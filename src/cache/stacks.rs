//! The memory of one thread's stacks of free blocks.
//!
//! It lies apart from the program's blocks, where no overrun or stale write can reach it. The first
//! stacks fit in the cache itself. Later ones are cut from a mapping, and when that is used up, all
//! move to a larger one.

use super::bin::Bin;
use crate::policy::units::KIB;
use crate::process::budget;
use crate::sys::memory::{self, Extent};
use crate::sys::sync::AtomicUsize;

/// Enough for a thread that uses a few blocks of a few sizes.
pub const FIRST_ENTRIES: usize = 128;

const SMALLEST_MAPPING: usize = 16 * KIB;

/// All zeroes has handed out nothing.
pub struct Stacks {
    mapping: Extent,
    /// How many entries have been handed out: of the mapping, if there is one.
    used: usize,
}

impl Stacks {
    fn cut<'a>(&mut self, first: &'a [AtomicUsize], len: usize) -> Option<&'a [AtomicUsize]> {
        let all = match self.mapping.len / size_of::<AtomicUsize>() {
            0 => first,
            // SAFETY: the mapping holds integers, and stays until every bin has moved out.
            count => unsafe {
                core::slice::from_raw_parts(memory::pointer(self.mapping.start), count)
            },
        };
        all.get(self.used..=self.used + len).inspect(|entries| self.used += entries.len())
    }

    /// Gives `bin` a stack of `len` entries, unless there is no memory for that.
    ///
    /// # Safety
    /// The caller owns the cache that has these stacks, the entries `first`, and `all` these bins. The
    /// stack is longer than the bin's present one.
    #[cold]
    pub unsafe fn lengthen<'a>(
        &mut self,
        first: &[AtomicUsize],
        all: impl Iterator<Item = &'a Bin> + Clone,
        bin: &Bin,
        len: usize,
    ) -> Option<()> {
        if let Some(entries) = self.cut(first, len) {
            // SAFETY: as the caller promises, and the entries are new.
            unsafe { bin.move_to(entries) };
            return Some(());
        }
        let len_of = |other: &Bin| if core::ptr::eq(other, bin) { len } else { other.stack_len() };
        let needed =
            all.clone().map(|bin| len_of(bin) + 1).sum::<usize>() * size_of::<AtomicUsize>();
        let mapping = memory::map((2 * needed).next_power_of_two().max(SMALLEST_MAPPING)).ok()?;
        budget::charge_anyway(mapping.len);
        let old = core::mem::replace(self, Self { mapping, used: 0 });
        // SAFETY: as above. The new mapping has room for every bin.
        unsafe {
            for bin in all.filter(|bin| len_of(bin) > 0) {
                bin.move_to(self.cut(first, len_of(bin))?);
            }
            old.unmap();
        }
        Some(())
    }

    /// Takes every stack back.
    ///
    /// # Safety
    /// The caller owns the cache. These are all its bins, and they have no blocks and no capacity.
    pub unsafe fn reset<'a>(&mut self, all: impl Iterator<Item = &'a Bin>) {
        // SAFETY: as the caller promises.
        unsafe {
            for bin in all.filter(|bin| bin.stack_len() > 0) {
                bin.reopen();
                bin.move_to(&[]);
            }
            core::mem::replace(self, Self { mapping: Extent::new(0, 0), used: 0 }).unmap();
        }
    }

    /// # Safety
    /// No bin has a stack here.
    unsafe fn unmap(self) {
        if self.mapping.len > 0 {
            // SAFETY: as the caller promises.
            _ = unsafe { memory::unmap(self.mapping) };
            budget::refund(self.mapping.len);
        }
    }
}
