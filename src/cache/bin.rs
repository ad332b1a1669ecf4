//! A stack of free blocks that its owner uses with plain loads and stores, and that another thread
//! can still empty.
//!
//! A pop lowers `top` first and compares it with `limit` afterwards, as it must anyway to notice
//! an empty stack. A sweeper sets `limit` to zero, runs a heavy fence, and then reads `top`. So
//! either the pop sees the zero and fails, or the sweeper sees the lower `top` and leaves that
//! block alone. A push writes only above `top`, where the sweeper does not reach.
//!
//! All else happens under the cache's lock. The owner's next miss reopens the bin, which also
//! cancels a sweep that is between its two steps.

use crate::spans::{Batch, Block};
use crate::sys::memory::prefetch;
use crate::sys::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sys::sync::{AtomicPtr, AtomicU16, AtomicU32, AtomicUsize, light_fence};
use core::ops::Range;
use core::sync::atomic::AtomicU8;

/// As glibc does, the C library notices a block that is freed twice in a row.
const CHECKS_FREES: bool = cfg!(feature = "internal-capi");

/// A pop fetches the next block for writing. Real crates gain 1-4% by that, and C programs nothing.
const PREFETCHES: bool = !cfg!(feature = "internal-capi");

/// The high bits of `top` count pops, in the same addition that lowers the index in its low half.
const COUNT_SHIFT: u32 = 21;
const POP: u32 = (1 << COUNT_SHIFT) - 1;
const INDEX: u32 = 0xffff;

/// The count carries into this bit, which a pop takes for a part of the index, far past any limit.
const LAPPED: u32 = 1 << 31;

/// One pop in this many fails although there may be blocks. That gives a thread that never misses
/// a chance to notice that it has moved to another node.
pub const LAP: u64 = (LAPPED >> COUNT_SHIFT) as u64;

/// All zeroes is a closed bin with no room.
#[derive(Default)]
#[repr(C, align(32))]
pub struct Bin {
    top: AtomicU32,
    /// The room, or zero while the bin is closed.
    limit: AtomicU32,
    /// Its stack. An entry of zero lies before it.
    entries: AtomicPtr<AtomicUsize>,
    stack_len: AtomicU16,
    /// How much of the stack the quota has granted.
    capacity: AtomicU16,
    /// How much of the capacity may be used.
    room: AtomicU16,
    /// The blocks below this index have been swept.
    swept: AtomicU16,
    /// `top` as the last sweep saw it.
    seen: AtomicU32,
    /// The count of pops at the latest overflow, plus one, or zero.
    overflowed_at: AtomicU16,
    /// How many overflows in a row have come with no pop since the one before.
    floods: AtomicU8,
}

#[inline(always)]
fn index(top: u32) -> u32 {
    top & INDEX
}

/// Marks a branch as unlikely.
#[cold]
#[inline(always)]
pub fn rarely() {}

fn copy(from: &[AtomicUsize], to: &[AtomicUsize]) {
    from.iter().zip(to).for_each(|(from, to)| to.store(from.load(Relaxed), Relaxed));
}

/// What the owner may do without the lock.
impl Bin {
    /// Takes the newest block.
    ///
    /// # Safety
    /// Only the owner calls this, and after `None` it calls [`Self::retreat`] before anything else.
    /// A bin that is never opened has no such rules.
    #[inline(always)]
    pub unsafe fn pop(&self) -> Option<Block> {
        // SAFETY: as the caller promises.
        unsafe { self.pop_by(POP) }
    }

    /// Does after all a pop that failed only because it ended a lap, and has been counted.
    ///
    /// # Safety
    /// As for [`Self::pop`], but this retreats by itself.
    #[inline]
    pub unsafe fn pop_again(&self) -> Option<Block> {
        // SAFETY: as the caller promises.
        let pop = || unsafe { self.pop_by(u32::MAX) }.ok_or_else(|| self.retreat()).ok();
        self.can_pop().then(pop)?
    }

    /// # Safety
    /// As for [`Self::pop`], and `step` lowers the index by one.
    #[inline(always)]
    unsafe fn pop_by(&self, step: u32) -> Option<Block> {
        let top = self.top.load(Relaxed).wrapping_add(step);
        self.top.store(top, Release);
        light_fence();
        let index = (top & (LAPPED | INDEX)) as usize;
        if index >= self.limit.load(Relaxed) as usize {
            return None;
        }
        // SAFETY: the index is under the limit, and so within the stack, whose entry gives up its block
        // and has another before it.
        unsafe {
            let entry = self.entries.load(Relaxed).add(index);
            if PREFETCHES {
                prefetch((*entry.sub(1)).load(Relaxed));
            }
            Some(Block::from_address((*entry).load(Relaxed)))
        }
    }

    /// Undoes a pop that failed, and says whether it ended a lap.
    #[inline]
    pub fn retreat(&self) -> bool {
        let top = self.top.load(Relaxed).wrapping_add(1);
        self.top.store(top & !LAPPED, Release);
        top & LAPPED != 0
    }

    /// Undoes a pop that failed, and its count too.
    #[cfg(all(feature = "internal-capi", not(feature = "checked")))]
    pub fn withdraw(&self) {
        self.top.store(self.top.load(Relaxed).wrapping_sub(POP), Release);
    }

    /// Makes this lap end after `pops` more, from one to [`LAP`]. Returns how far that has moved the
    /// count of pops on, wrapping. Only the owner calls this.
    pub fn end_lap_after(&self, pops: u32) -> u64 {
        let (before, count) = (self.pops(), LAP as u32 - pops);
        self.top.store(self.top.load(Relaxed) & POP | count << COUNT_SHIFT, Release);
        u64::from(count).wrapping_sub(before)
    }

    /// Adds a block, if there is room and it is not [a repeat](Self::is_repeat).
    ///
    /// # Safety
    /// Only the owner calls this, unless the bin is never opened.
    #[inline(always)]
    pub unsafe fn push(&self, block: Block) -> Result<(), Block> {
        let top = self.top.load(Relaxed);
        if index(top) >= self.limit.load(Relaxed) {
            return Err(block);
        }
        // SAFETY: the index is under the limit, and so within the stack, which has an entry before it.
        unsafe {
            let entry = self.entries.load(Relaxed).add(index(top) as usize);
            if CHECKS_FREES && (*entry.sub(1)).load(Relaxed) == block.address() {
                rarely();
                return Err(block);
            }
            (*entry).store(block.into_address(), Relaxed);
        }
        self.top.store(top + 1, Release);
        Ok(())
    }

    /// Whether `block` is the newest in the bin already, where that is checked. That means nothing if a
    /// sweep has begun before the block was freed, and the bin has not been reopened.
    ///
    /// # Safety
    /// The caller is the owner.
    #[inline]
    pub unsafe fn is_repeat(&self, block: &Block) -> bool {
        // SAFETY: the caller is the owner.
        let held = || unsafe { &self.stack()[..self.height()] };
        CHECKS_FREES && held().last().is_some_and(|newest| newest.load(Relaxed) == block.address())
    }

    /// Notes an overflow, for [`Self::floods`] and [`Self::take_overflow`].
    pub fn note_overflow(&self) {
        let (before, now) = (self.overflowed_at.load(Relaxed), self.pops() as u16 + 1);
        self.overflowed_at.store(now, Relaxed);
        self.floods.store(if before == now { self.floods().saturating_add(1) } else { 0 }, Relaxed);
    }

    /// How many more overflows the latest mass of frees seems to have caused, after its first.
    pub fn floods(&self) -> u8 {
        self.floods.load(Relaxed)
    }

    /// Whether there has been an overflow since the last call.
    pub fn take_overflow(&self) -> bool {
        let has_overflowed = self.overflowed_at.load(Relaxed) != 0;
        self.overflowed_at.store(0, Relaxed);
        has_overflowed
    }
}

/// What anyone may ask. Only the owner gets answers that stay true.
impl Bin {
    /// The index above the newest block. A failed pop of an empty bin leaves it at minus one.
    #[inline]
    fn height(&self) -> usize {
        (self.top.load(Acquire) as i16).max(0) as usize
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.height().saturating_sub(self.swept.load(Relaxed) as usize)
    }

    /// Whether it is open and has a block.
    #[inline(always)]
    pub fn can_pop(&self) -> bool {
        index(self.top.load(Relaxed)).wrapping_sub(1) < self.limit.load(Relaxed)
    }

    #[inline]
    pub fn stack_len(&self) -> usize {
        self.stack_len.load(Relaxed).into()
    }

    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity.load(Relaxed) as usize
    }

    #[inline]
    pub fn room(&self) -> usize {
        self.room.load(Relaxed) as usize
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        self.limit.load(Relaxed) != 0
    }

    #[cfg(test)]
    pub fn stack_address(&self) -> usize {
        self.entries.load(Relaxed).addr()
    }

    /// The pops since the last lap.
    pub fn pops(&self) -> u64 {
        (self.top.load(Relaxed) >> COUNT_SHIFT).into()
    }
}

/// What is done under the cache's lock.
impl Bin {
    /// All the entries, in use or not.
    ///
    /// # Safety
    /// The caller is the owner, or holds the lock for as long as it uses them.
    #[inline]
    unsafe fn stack(&self) -> &[AtomicUsize] {
        match self.stack_len() {
            0 => &[],
            // SAFETY: `move_to` was given this many entries, and is not called meanwhile.
            len => unsafe { core::slice::from_raw_parts(self.entries.load(Relaxed), len) },
        }
    }

    /// Sets the capacity, up to the length of the stack, and returns it. The room becomes the same.
    pub fn set_capacity(&self, blocks: usize) -> usize {
        let capacity = blocks.min(self.stack_len());
        self.capacity.store(capacity as u16, Relaxed);
        self.set_room(capacity);
        capacity
    }

    /// Lets the bin hold so many blocks, up to its capacity, from when it is next opened.
    #[inline]
    pub fn set_room(&self, blocks: usize) {
        self.room.store(blocks.min(self.capacity()) as u16, Relaxed);
    }

    /// Makes the blocks in `kept` the whole of the bin, and opens it if it has any room.
    ///
    /// # Safety
    /// The caller is the owner and holds the lock. Those entries hold free blocks that are its own.
    #[inline]
    unsafe fn keep(&self, kept: Range<usize>) {
        if kept.start > 0 {
            // SAFETY: the caller holds the lock.
            let stack = unsafe { self.stack() };
            copy(&stack[kept.clone()], stack);
        }
        let top = self.top.load(Relaxed);
        self.top.store(top - index(top) + kept.len() as u32, Release);
        self.swept.store(0, Relaxed);
        self.limit.store(self.room.load(Relaxed).into(), Relaxed);
    }

    /// Opens the bin with what a sweep has left in it.
    ///
    /// # Safety
    /// The caller is the owner and holds the lock. The same goes for the next four functions, which
    /// are for a bin that has been reopened under that lock.
    #[inline]
    pub unsafe fn reopen(&self) {
        let end = self.height();
        // SAFETY: no sweep has taken these, and none can while we hold the lock.
        unsafe { self.keep(end.min(self.swept.load(Relaxed).into())..end) };
    }

    /// Takes the newest block, whatever the room, without counting a pop.
    ///
    /// # Safety
    /// As for [`Self::reopen`].
    #[inline]
    pub unsafe fn take(&self) -> Option<Block> {
        let newest = self.height().checked_sub(1)?;
        self.top.store(self.top.load(Relaxed) - 1, Release);
        // SAFETY: the entry held a block, and no longer counts.
        Some(unsafe { Block::from_address(self.stack()[newest].load(Relaxed)) })
    }

    /// Lets `fill` put up to `count` blocks in an empty bin. Those that come first go out first.
    ///
    /// # Safety
    /// As for [`Self::reopen`].
    #[inline]
    pub unsafe fn refill<R>(&self, count: usize, fill: impl FnOnce(&mut Batch) -> R) -> R {
        // SAFETY: the entries are unused, and are the bin's again once the batch has moved.
        unsafe {
            let stack = self.stack();
            let mut batch = Batch::empty(&stack[..count.min(stack.len())]);
            let result = fill(&mut batch);
            self.keep(0..batch.move_to(stack));
            result
        }
    }

    /// Hands up to `count` of the oldest blocks to `receive`.
    ///
    /// # Safety
    /// As for [`Self::reopen`].
    #[inline]
    pub unsafe fn shed(&self, count: usize, receive: impl FnOnce(Batch)) {
        let (len, count) = (self.height(), count.min(self.height()));
        // SAFETY: the entries hold blocks, and those that are handed over are not kept.
        unsafe {
            receive(Batch::full(&self.stack()[..count]));
            self.keep(count..len);
        }
    }

    /// Hands up to `count` of the newest blocks to `receive`, which moves no others.
    ///
    /// # Safety
    /// As for [`Self::reopen`].
    #[inline]
    pub unsafe fn skim(&self, count: usize, receive: impl FnOnce(Batch)) {
        let kept = self.height().saturating_sub(count);
        // SAFETY: as in `shed`.
        unsafe {
            receive(Batch::full(&self.stack()[kept..self.height()]));
            self.keep(0..kept);
        }
    }

    /// Moves to the stack that follows the first of `entries`, or to none.
    ///
    /// # Safety
    /// The caller is the owner and holds the lock. The entries are fewer than 32,768, enough for the
    /// blocks and the capacity, and the bin's alone until they are replaced in turn.
    pub unsafe fn move_to(&self, entries: &[AtomicUsize]) {
        entries.first().inspect(|before| before.store(0, Relaxed));
        let len = entries.len().saturating_sub(1);
        // SAFETY: as the caller promises.
        unsafe {
            copy(&self.stack()[..self.height()], &entries[entries.len() - len..]);
            self.entries.store(entries.as_ptr().add(entries.len() - len).cast_mut(), Relaxed);
        }
        self.stack_len.store(len as u16, Relaxed);
    }

    /// Whether the owner has left the bin alone since the last call.
    pub fn was_idle(&self) -> bool {
        let top = self.top.load(Relaxed);
        self.seen.swap(top, Relaxed) == top
    }

    /// Makes the owner's pops and pushes fail. The first step of a sweep.
    pub fn close(&self) {
        self.limit.store(0, Relaxed);
    }

    /// Takes the blocks, unless the owner has reopened the bin. The second step of a sweep.
    ///
    /// # Safety
    /// The caller holds the lock for as long as it uses the result. If the bin is closed, then the
    /// owner closed it, or is the caller, or the caller has run a heavy fence since.
    pub unsafe fn sweep(&self) -> Batch<'_> {
        let (first, end) = (usize::from(self.swept.load(Relaxed)), self.height());
        let taken = if self.is_open() || end <= first { 0..0 } else { first..end };
        self.swept.store((first + taken.len()) as u16, Relaxed);
        // SAFETY: the caller holds the lock, and the owner no longer counts those entries.
        unsafe { Batch::full(&self.stack()[taken]) }
    }
}
