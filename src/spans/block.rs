//! Small blocks as values that are owned, singly and in batches.

use crate::pages::tag::Tag;
use crate::policy::class::Class;
use crate::sys::sync::{AtomicUsize, Ordering::Relaxed};
use core::num::NonZeroUsize;

/// A small block that its span counts as in use. Whoever has the value owns it.
#[derive(Debug)]
#[must_use]
pub struct Block(NonZeroUsize);

impl Block {
    /// Takes ownership of a block.
    ///
    /// # Safety
    /// The address is that of a small block that is in use, and it has no other owner.
    #[inline(always)]
    pub unsafe fn from_address(address: usize) -> Self {
        // SAFETY: no region starts at zero.
        Self(unsafe { NonZeroUsize::new_unchecked(address) })
    }

    #[inline(always)]
    pub fn address(&self) -> usize {
        self.0.get()
    }

    /// Hands the block to the program, or to an entry that owns it from now on.
    #[inline(always)]
    pub fn into_address(self) -> usize {
        self.address()
    }

    #[inline(always)]
    pub(super) fn tag(&self) -> Tag {
        // SAFETY: the block is in a span.
        unsafe { Tag::of(self.address()) }
    }

    /// The number of the shard that it belongs to.
    #[inline(always)]
    pub fn shard(&self) -> u16 {
        self.tag().owner
    }

    #[inline]
    pub fn class(&self) -> Class {
        self.class_and_shard().0
    }

    #[inline]
    pub fn class_and_shard(&self) -> (Class, u16) {
        let tag = self.tag();
        (tag.class().unwrap_or_default(), tag.owner)
    }
}

/// Blocks in borrowed entries. It owns them, and is a stack that grows from the last entry backwards.
#[must_use]
pub struct Batch<'a> {
    entries: &'a [AtomicUsize],
    /// The entries from here on hold its blocks.
    first: usize,
    /// So many at the start hold blocks that have been set aside. No more than `first`.
    aside: usize,
}

impl<'a> Batch<'a> {
    /// # Safety
    /// Nothing else uses the entries while the batch lives.
    #[inline]
    pub unsafe fn empty(entries: &'a [AtomicUsize]) -> Self {
        Self { entries, first: entries.len(), aside: 0 }
    }

    /// # Safety
    /// The same, and each entry gives up a block as for [`Block::from_address`].
    #[inline]
    pub unsafe fn full(entries: &'a [AtomicUsize]) -> Self {
        Self { entries, first: 0, aside: 0 }
    }

    /// Runs `work` on a batch with room for one block, which may be in it.
    #[inline]
    pub fn of_one<R>(block: Option<Block>, work: impl FnOnce(Batch) -> R) -> R {
        let entries = [AtomicUsize::new(0)];
        let mut batch = Batch { entries: &entries, first: 1, aside: 0 };
        block.into_iter().for_each(|block| batch.push(block));
        work(batch)
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.entries.len() - self.first
    }

    #[inline]
    pub fn room(&self) -> usize {
        self.first - self.aside
    }

    /// Adds a block. Without [room](Self::room) it is lost.
    #[inline]
    pub fn push(&mut self, block: Block) {
        debug_assert!(self.room() > 0);
        if let Some(entry) =
            self.entries.get(self.first.wrapping_sub(1)).filter(|_| self.room() > 0)
        {
            entry.store(block.into_address(), Relaxed);
            self.first -= 1;
        }
    }

    /// Adds `count` blocks that lie `stride` apart from `address` on, as far as there is room, and
    /// returns how many that was.
    ///
    /// # Safety
    /// Each that is added is given up as for [`Block::from_address`].
    #[inline]
    pub unsafe fn push_row(&mut self, mut address: usize, stride: usize, count: usize) -> usize {
        let count = count.min(self.room());
        for entry in self.entries[self.first - count..self.first].iter().rev() {
            entry.store(address, Relaxed);
            address += stride;
        }
        self.first -= count;
        count
    }

    #[inline]
    pub fn pop(&mut self) -> Option<Block> {
        self.pop_if(|_| true)
    }

    /// Takes the next block if its address is `wanted`.
    #[inline]
    pub fn pop_if(&mut self, wanted: impl FnOnce(usize) -> bool) -> Option<Block> {
        let address = self.entries.get(self.first)?.load(Relaxed);
        wanted(address).then(|| {
            self.first += 1;
            // SAFETY: the entry owned the block, and no longer counts.
            unsafe { Block::from_address(address) }
        })
    }

    /// Shows the block that would be taken after `ahead` others.
    #[inline]
    pub fn peek<R>(&self, ahead: usize, look: impl FnOnce(&Block) -> R) -> Option<R> {
        let address = self.entries.get(self.first + ahead)?.load(Relaxed);
        // SAFETY: the batch owns the block, and only lends it.
        Some(look(&unsafe { Block::from_address(address) }))
    }

    /// Keeps a block that has just been taken, for [`Self::into_aside`].
    #[inline]
    pub fn set_aside(&mut self, block: Block) {
        debug_assert!(self.room() > 0);
        if let Some(entry) = self.entries.get(self.aside).filter(|_| self.room() > 0) {
            entry.store(block.into_address(), Relaxed);
            self.aside += 1;
        }
    }

    /// The blocks that were set aside, once the others have been taken.
    #[inline]
    pub fn into_aside(self) -> Self {
        debug_assert_eq!(self.len(), 0);
        Self { entries: &self.entries[..self.aside], first: 0, aside: 0 }
    }

    /// Splits the blocks into those that `pick` selects and the others.
    #[inline]
    pub fn partition(self, mut pick: impl FnMut(&Block) -> bool) -> (Self, Self) {
        let (entries, mut others) = (&self.entries[self.first..], 0);
        for (index, entry) in entries.iter().enumerate() {
            if self.peek(index, &mut pick) == Some(false) {
                let other = entry.load(Relaxed);
                entry.store(entries[others].load(Relaxed), Relaxed);
                entries[others].store(other, Relaxed);
                others += 1;
            }
        }
        let (others, picked) = entries.split_at(others);
        (Self { entries: picked, first: 0, aside: 0 }, Self { entries: others, first: 0, aside: 0 })
    }

    /// Moves the blocks to the start of `entries`, which own them from now on, and returns how many
    /// they are. Those may be the entries that the batch started with.
    #[inline]
    pub fn move_to(self, entries: &[AtomicUsize]) -> usize {
        let own = &self.entries[self.first..];
        debug_assert!(own.len() <= entries.len());
        if own.as_ptr() != entries.as_ptr() {
            own.iter().zip(entries).for_each(|(from, to)| to.store(from.load(Relaxed), Relaxed));
        }
        own.len().min(entries.len())
    }
}
