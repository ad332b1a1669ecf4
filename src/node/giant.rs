//! Giants: blocks with a mapping of their own.
//!
//! A block becomes one by being too large for a region, or when `realloc` has the kernel move its
//! pages out of one. There are few, so a list of records tells them from other blocks.

use crate::node::budget::{self, Shortage};
use crate::node::grow::Manner;
use crate::node::permanent::{self, Link};
use crate::node::settings::settings;
use crate::node::{Arena, Run};
use crate::policy::page_map::{Backing, frames_over};
use crate::policy::units::FRAME;
use crate::sys::lock::{Hold, Lock};
use crate::sys::memory::{self, Extent};
use crate::sys::sync::AtomicU32;
use core::alloc::Layout;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicUsize};

/// The record of a giant. Only the block's owner changes it, and others only compare `start` with
/// an address of their own. `start` is zero whenever the kernel could give its address to another.
pub struct Giant {
    start: AtomicUsize,
    len: AtomicUsize,
    arena: Link<Arena>,
    /// Changes under [`RECORDING`].
    in_use: AtomicBool,
    next: Link<Giant>,
}

static RECORDS: Link<Giant> = Link::new();
static RECORDING: Lock<()> = Lock::with_state(AtomicU32::new(0));

pub(super) fn lock() -> &'static dyn Hold {
    &RECORDING
}

impl Giant {
    /// The record of the caller's block at `address`, if it is a giant.
    #[inline]
    pub fn at(address: usize) -> Option<&'static Self> {
        RECORDS.chain(|giant| &giant.next).find(|giant| giant.start.load(Relaxed) == address)
    }

    #[cfg(feature = "checked")]
    pub fn arena(&self) -> Option<&'static Arena> {
        self.arena.get()
    }

    /// Maps an untouched block, charges for all but `owed` of its bytes, and returns its address.
    pub fn map(arena: &'static Arena, layout: Layout, owed: usize) -> Result<usize, Shortage> {
        Self::found(arena, layout.size().next_multiple_of(FRAME), owed, |len| {
            let extent = memory::map_aligned(len, layout.align().max(FRAME)).ok()?;
            settings().plan.place(extent, arena.site);
            Some(extent)
        })
    }

    /// Makes a block that is a run of whole frames into a larger giant, by moving its pages. After
    /// an error the block is as it was.
    pub fn from_run(run: Run, size: usize) -> Result<usize, Shortage> {
        let (extent, region) = (run.extent(), run.region());
        let pooled = {
            let locked = region.lock();
            frames_over(&run.range())
                .any(|index| locked.map.frame(index).backing == Backing::Hugetlb)
        };
        if pooled || extent.shrunk_to(FRAME) != extent {
            return Err(Shortage::Unsuitable);
        }
        // SAFETY: the run is ours, and is forgotten if the call succeeds.
        let moved = |len| unsafe { memory::remap(extent, len, true) }.ok();
        let address = Self::found(region.arena, size.next_multiple_of(FRAME), extent.len, moved)?;
        region.arena.counters.large.fetch_sub(extent.len, Relaxed);
        // The moved pages keep their charge.
        budget::charge_anyway(run.forget());
        Ok(address)
    }

    /// Records the `len` bytes that `map` provides, of which `charged` are paid for.
    fn found(
        arena: &'static Arena,
        len: usize,
        charged: usize,
        map: impl FnOnce(usize) -> Option<Extent>,
    ) -> Result<usize, Shortage> {
        let giant = Self::vacant_record().ok_or(Shortage::System)?;
        let extent =
            budget::charge_for(len - charged, || map(len)).inspect_err(|_| giant.retire())?;
        giant.arena.set(arena);
        giant.record(extent);
        Ok(extent.start)
    }

    fn vacant_record() -> Option<&'static Self> {
        let _guard = RECORDING.lock();
        let vacant = RECORDS.chain(|giant| &giant.next).find(|giant| !giant.in_use.load(Relaxed));
        let new = || {
            // SAFETY: a record is made of atomics.
            let giant: &Self = unsafe { permanent::zeroed() }?;
            RECORDS.prepend(giant, |giant| &giant.next);
            Some(giant)
        };
        vacant.or_else(new).inspect(|giant| giant.in_use.store(true, Relaxed))
    }

    fn retire(&self) {
        let _guard = RECORDING.lock();
        self.in_use.store(false, Relaxed);
    }

    fn record(&self, extent: Extent) {
        let change = extent.len.wrapping_sub(self.len.swap(extent.len, Relaxed));
        self.start.store(extent.start, Relaxed);
        if let Some(arena) = self.arena.get() {
            arena.counters.large.fetch_add(change, Relaxed);
            arena.counters.giant.fetch_add(change, Relaxed);
            arena.note_peak();
        }
    }

    pub fn advise(&self, manner: Manner) {
        manner.advise(Extent::new(self.start.load(Relaxed), self.size()));
    }

    pub fn size(&self) -> usize {
        self.len.load(Relaxed)
    }

    /// Resizes the block, moving its pages if it must and `may_move`, and returns its address.
    ///
    /// # Safety
    /// The block is the caller's.
    pub unsafe fn resize(&self, size: usize, may_move: bool) -> Result<usize, Shortage> {
        let (len, before) = (size.next_multiple_of(FRAME), self.size());
        let extent = Extent::new(self.start.swap(0, Relaxed), before);
        // SAFETY: the mapping is the caller's block.
        let remap = || unsafe { memory::remap(extent, len, may_move) }.ok();
        let result = budget::charge_for(len.saturating_sub(before), remap);
        let now = result.unwrap_or(extent);
        budget::refund(before.saturating_sub(now.len));
        self.record(now);
        result.map(|now| now.start)
    }

    /// Frees the block.
    ///
    /// # Safety
    /// The block is the caller's, and is not used again.
    pub unsafe fn free(&self) {
        let extent = Extent::new(self.start.load(Relaxed), self.size());
        self.record(Extent::new(0, 0));
        self.retire();
        // SAFETY: as the caller promises. A process at its limit of mappings may be unable to
        // unmap, but it can still give the pages back.
        let _ = unsafe { memory::unmap(extent).or_else(|_| memory::discard(extent)) };
        budget::refund(extent.len);
    }
}
