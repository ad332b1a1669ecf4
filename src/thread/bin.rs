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

use crate::sys::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sys::sync::{AtomicPtr, AtomicU32, AtomicUsize, light_fence};
use core::ops::Range;

/// The high bits of `top` count pops, in the same addition that lowers the index in its low half.
const COUNT_SHIFT: u32 = 22;
const POP: u32 = (1 << COUNT_SHIFT) - 1;

/// One pop in this many fails although there may be blocks. That gives a thread that never misses
/// a chance to notice that it has moved to another node.
pub const LAP: u64 = 1 << (u32::BITS - COUNT_SHIFT);

/// All zeroes is a closed bin with no room.
#[derive(Default)]
#[repr(C, align(32))]
pub struct Bin {
    top: AtomicU32,
    /// The room, or zero while the bin is closed.
    limit: AtomicU32,
    entries: AtomicPtr<AtomicUsize>,
    capacity: AtomicU32,
    /// How much of the capacity may be used.
    room: AtomicU32,
    /// The blocks below this index have been swept.
    swept: AtomicU32,
    /// `top` as the last sweep saw it.
    seen: AtomicU32,
}

#[inline(always)]
fn index(top: u32) -> u32 {
    top & 0xffff
}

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
    pub unsafe fn pop(&self) -> Option<usize> {
        let (top, lapped) = self.top.load(Relaxed).overflowing_add(POP);
        self.top.store(top, Release);
        light_fence();
        if lapped || index(top) >= self.limit.load(Relaxed) {
            return None;
        }
        // SAFETY: the index is under the limit, and so within the stack.
        Some(unsafe { &*self.entries.load(Relaxed).add(index(top) as usize) }.load(Relaxed))
    }

    /// Undoes a pop that failed, and says whether it ended a lap.
    #[inline]
    pub fn retreat(&self) -> bool {
        let top = self.top.load(Relaxed).wrapping_add(1);
        self.top.store(top, Release);
        top >> COUNT_SHIFT == 0
    }

    /// Undoes a pop that failed, and its count too.
    #[cfg(all(feature = "internal-capi", not(feature = "checked")))]
    pub fn withdraw(&self) {
        self.top.store(self.top.load(Relaxed).wrapping_sub(POP), Release);
    }

    /// Makes this lap end after `pops` more, from one to [`LAP`]. Returns how far that has moved the
    /// count of pops on, wrapping. Only the owner calls this.
    #[cfg(feature = "profile")]
    pub fn end_lap_after(&self, pops: u32) -> u64 {
        let (before, count) = (self.pops(), LAP as u32 - pops);
        self.top.store(self.top.load(Relaxed) & POP | count << COUNT_SHIFT, Release);
        u64::from(count).wrapping_sub(before)
    }

    /// Adds a block, if there is room.
    ///
    /// # Safety
    /// Only the owner calls this, unless the bin is never opened.
    #[inline(always)]
    pub unsafe fn push(&self, block: usize) -> bool {
        let top = self.top.load(Relaxed);
        if index(top) >= self.limit.load(Relaxed) {
            return false;
        }
        // SAFETY: the index is under the limit, and so within the stack.
        unsafe { &*self.entries.load(Relaxed).add(index(top) as usize) }.store(block, Relaxed);
        self.top.store(top + 1, Release);
        true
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
    /// The caller holds the lock for as long as it uses them.
    #[inline]
    pub unsafe fn stack(&self) -> &[AtomicUsize] {
        match self.capacity() {
            0 => &[],
            // SAFETY: `replace_stack` was given this many entries, and is not called meanwhile.
            capacity => unsafe {
                core::slice::from_raw_parts(self.entries.load(Relaxed), capacity)
            },
        }
    }

    /// Lets the bin hold so many blocks, up to its capacity, from when it is next opened. That is
    /// to be no fewer than it then keeps.
    #[inline]
    pub fn set_room(&self, blocks: usize) {
        self.room.store(blocks.min(self.capacity()) as u32, Relaxed);
    }

    /// Makes the blocks in `kept` the whole of the bin, and opens it.
    ///
    /// # Safety
    /// The caller is the owner and holds the lock. Those entries hold free blocks that are its own.
    #[inline]
    pub unsafe fn keep(&self, kept: Range<usize>) {
        if kept.start > 0 {
            // SAFETY: the caller holds the lock.
            let stack = unsafe { self.stack() };
            copy(&stack[kept.clone()], stack);
        }
        let top = self.top.load(Relaxed);
        self.top.store(top - index(top) + kept.len() as u32, Release);
        self.swept.store(0, Relaxed);
        self.limit.store(self.room.load(Relaxed), Relaxed);
    }

    /// Opens the bin with what a sweep has left in it, and returns how many blocks that is.
    ///
    /// # Safety
    /// The caller is the owner and holds the lock.
    #[inline]
    pub unsafe fn reopen(&self) -> usize {
        let kept = self.swept.load(Relaxed) as usize..self.height();
        // SAFETY: no sweep has taken these, and none can while we hold the lock.
        unsafe { self.keep(kept.clone()) };
        kept.len()
    }

    /// Moves the blocks to another stack, and opens the bin if that has room at all.
    ///
    /// # Safety
    /// The caller is the owner and holds the lock. The entries are enough for the blocks, fewer than
    /// 32,768, and the bin's alone until they are replaced in turn.
    pub unsafe fn replace_stack(&self, entries: &[AtomicUsize]) {
        // SAFETY: as the caller promises.
        unsafe {
            let len = self.reopen();
            copy(&self.stack()[..len], entries);
            self.entries.store(entries.as_ptr().cast_mut(), Relaxed);
            self.capacity.store(entries.len() as u32, Relaxed);
            self.set_room(entries.len());
            self.keep(0..len);
        }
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
    pub unsafe fn sweep(&self) -> &[AtomicUsize] {
        let (first, end) = (self.swept.load(Relaxed) as usize, self.height());
        if self.is_open() || end <= first {
            return &[];
        }
        self.swept.store(end as u32, Relaxed);
        // SAFETY: the caller holds the lock.
        unsafe { &self.stack()[first..end] }
    }
}
