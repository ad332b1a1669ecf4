//! Gives free pages back to the kernel.
//!
//! Pages are taken out of the map as if they were allocated, discarded with no lock of a region
//! held, and freed again as cold.

use crate::node::grow::SEAMS_MAX;
use crate::node::region::{Locked, Region, SHEET};
use crate::node::settings::{self, settings};
use crate::node::{Arena, Run, budget};
use crate::policy::gaps::runs;
use crate::policy::page_map::{
    Backing, Fit, Frame, WHOLE, frames_over, frames_within, pages_of, split,
};
use crate::policy::units::{MIB, PAGE, PAGES_PER_FRAME};
use crate::sys::memory::{self, Advice};
use core::ops::Range;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// One step is short enough that a request or a `fork` can wait for it.
const STEP: usize = 64 * PAGES_PER_FRAME;

/// A huge page is not worth breaking up for fewer idle pages than this, unless memory is short.
const WORTH_A_SPLIT: u32 = PAGES_PER_FRAME as u32 / 4;

/// So many cold frames in a row go altogether, with their page tables and their commit charge. Fewer
/// are likely to be wanted again, and to be worth less than the call that would map them.
const WORTH_UNMAPPING: usize = 32;

/// Where addresses are scarce, all but lone frames go.
const WORTH_TWO_SEAMS: usize = 2;

/// Which free pages to give back.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Scope {
    /// Those in frames last freed into no later than this, other than a reserve.
    IdleSince(u64),
    All,
}

impl Scope {
    /// What decay will take sooner or later.
    pub const UNRESERVED: Self = Self::IdleSince(u64::MAX - 1);

    /// The pages of `frame` to take. A vacant frame is taken whole, so that its span table goes too.
    fn pages(self, frame: &Frame, page_size: usize) -> u64 {
        let mut idle = frame.idle();
        if let Self::IdleSince(cutoff) = self {
            idle &= !frame.reserved;
            if frame.freed_at > cutoff
                || (frame.backing == Backing::Huge && idle.count_ones() < WORTH_A_SPLIT)
            {
                return 0;
            }
        }
        let spare = idle | Fit::Cold.pages(frame);
        match idle {
            0 => 0,
            _ if spare == WHOLE => WHOLE,
            _ if frame.backing == Backing::Hugetlb => 0,
            _ if page_size <= PAGE => idle,
            _ => {
                // The kernel's pages are pairs of ours.
                let pairs = spare & spare >> 1 & (idle | idle >> 1) & (WHOLE / 3);
                pairs | pairs << 1
            }
        }
    }
}

impl Arena {
    /// Gives back about `amount` bytes of the free pages in `scope`, and returns how many it did.
    pub fn purge(&'static self, scope: Scope, amount: usize) -> usize {
        let mut purged = 0;
        for region in self.regions() {
            let (before, mut rest) = (purged, pages_of(&region.lock().map.frames()));
            while purged < amount
                && let Some(bytes) = region.purge_step(&mut rest, scope)
            {
                purged += bytes;
            }
            if purged > before {
                let scarce = settings::addresses_are_scarce();
                region
                    .unmap_cold(if scarce { WORTH_TWO_SEAMS } else { WORTH_UNMAPPING }, SEAMS_MAX);
            }
        }
        if purged > 0 {
            self.counters.purged.fetch_add(purged as u64, Relaxed);
            self.counters.purges.fetch_add(1, Relaxed);
            self.node_slack.expire();
        }
        purged
    }

    /// Unmaps every cold frame, for a request that needs the address space.
    pub fn unmap_cold(&self) {
        self.regions().for_each(|region| region.unmap_cold(1, usize::MAX));
    }

    /// Whether decay has yet to give back pages that are free now.
    pub fn has_pages_to_decay(&self) -> bool {
        let pick = |frame: &Frame| Scope::UNRESERVED.pages(frame, settings().page_size);
        self.regions().any(|region| region.lock().next_to_purge(&(0..usize::MAX), pick).is_some())
    }
}

/// Gives back about `amount` bytes of any arena's free pages, and returns how many it did.
pub fn anywhere(amount: usize) -> usize {
    Arena::all()
        .fold(0, |purged, arena| purged + arena.purge(Scope::All, amount.saturating_sub(purged)))
}

/// Near a limit, gives back what the system needs, once enough has been freed to be worth asking.
#[cold]
pub fn relieve_soon(freed: usize) {
    /// Asking takes tens of microseconds, far less than writing this much did.
    const WORTH_ASKING: usize = 16 * MIB;
    static UNCHECKED: AtomicUsize = AtomicUsize::new(0);
    if UNCHECKED.fetch_add(freed, Relaxed) + freed >= WORTH_ASKING {
        UNCHECKED.store(0, Relaxed);
        anywhere(budget::read_slack().to_keep.min(0).unsigned_abs());
    }
}

impl Locked {
    /// The next pages to purge in one call: either ordinary ones, or whole hugetlb pages.
    fn next_to_purge(
        &self,
        within: &Range<usize>,
        pick: impl Fn(&Frame) -> u64,
    ) -> Option<Range<usize>> {
        let mut rest = within.start..within.end.min(pages_of(&self.map.frames()).end);
        let pooled = |frame: &Frame| frame.backing == Backing::Hugetlb;
        loop {
            rest.start = self.map.stretch(&rest, 1, &pick)?.start;
            let is_pooled = pooled(self.map.frame(rest.start / PAGES_PER_FRAME));
            let alike = |frame: &Frame| {
                if pooled(frame) == is_pooled { pick(frame) } else { 0 }
            };
            let Some(unit) = settings::hugetlb_size().filter(|_| is_pooled).map(|size| size / PAGE)
            else {
                return self.map.stretch(&rest, STEP, alike);
            };
            let pages = self.map.stretch(&rest, usize::MAX, alike)?;
            let whole = pages.start.next_multiple_of(unit)..pages.end / unit * unit;
            if !whole.is_empty() {
                return Some(whole);
            }
            rest.start = pages.end;
        }
    }

    /// Records that the kernel has taken `pages`, which are in use, and returns the bytes refunded.
    fn cool(&mut self, pages: &Range<usize>) -> usize {
        let mut bytes = 0;
        self.edit(pages, |frame, mask| {
            bytes += (frame.resident & mask).count_ones() as usize * PAGE;
            frame.resident &= !mask;
            frame.dirty &= !mask;
            if mask == WHOLE {
                budget::refund(usize::from(frame.sheets) * SHEET);
                (frame.sheets, frame.unsure) = (0, false);
            }
        });
        budget::refund(bytes);
        bytes
    }
}

impl Region {
    /// Purges the next stretch of `rest`, and returns the bytes given back.
    fn purge_step(&'static self, rest: &mut Range<usize>, scope: Scope) -> Option<usize> {
        let _chores = self.arena.chores.lock();
        let mut locked = self.lock();
        let pages = locked.next_to_purge(rest, |frame| scope.pages(frame, settings().page_size))?;
        let pooled = locked.map.frame(frames_over(&pages).start).backing == Backing::Hugetlb;
        let run = locked.take(&pages, 0);
        drop(locked);
        rest.start = pages.end;
        Some(if pooled { run.unmap() } else { run.discard() })
    }

    /// Unmaps stretches of at least `fewest` cold frames, while the region has under `seams`.
    fn unmap_cold(&'static self, fewest: usize, seams: usize) {
        let _chores = self.arena.chores.lock();
        let cold = |frame: &Frame| {
            if Fit::Cold.pages(frame) == WHOLE { WHOLE } else { 0 }
        };
        let mut rest = pages_of(&self.lock().map.frames());
        loop {
            let mut locked = self.lock();
            let Some(pages) = locked.map.stretch(&rest, usize::MAX, cold) else {
                return;
            };
            rest.start = pages.end;
            if pages.len() >= fewest * PAGES_PER_FRAME && locked.map.seams() < seams {
                let run = locked.take(&pages, 0);
                drop(locked);
                run.unmap();
            }
        }
    }
}

impl Run {
    /// Frees the run as it was before it was taken, after the kernel has refused it. Decay does
    /// not try again until the next free in its frames.
    fn put_back(self) -> usize {
        self.region().lock().edit(&self.range(), |frame, mask| {
            frame.free |= mask;
            frame.freed_at = u64::MAX;
        });
        0
    }

    /// Frees the run as cold pages, and returns the bytes given back. The run is made of whole
    /// pages of the kernel's, none of them hugetlb.
    pub(super) fn discard(self) -> usize {
        let (region, pages) = (self.region(), self.range());
        for (index, mask) in split(&pages).filter(|&(_, mask)| mask != WHOLE) {
            self.break_up(index, mask);
        }
        // SAFETY: the pages are this run's, and it ends here.
        if unsafe { memory::discard(self.extent()) }.is_err() {
            return self.unmap_whole_frames();
        }
        self.discard_span_tables();
        let mut locked = region.lock();
        let bytes = locked.cool(&pages);
        locked.edit(&pages, |frame, mask| frame.free |= mask);
        bytes
    }

    /// Prepares the pages in `mask` of a frame to be discarded without the rest. A huge page must
    /// be split to be freed in part, and must lose its advice or the kernel would fill it in again.
    fn break_up(&self, index: usize, mask: u64) {
        let (region, frame) = (self.region(), index..index + 1);
        let mut locked = region.lock();
        if locked.map.frame(index).backing != Backing::Huge {
            return;
        }
        let may_split = locked.map.seams() < SEAMS_MAX;
        if may_split {
            locked.map.set_backing(&frame, Backing::Small);
        }
        drop(locked);
        if may_split {
            let _ = memory::advise(region.extent(&pages_of(&frame)), Advice::SmallPages);
        }
        let first = index * PAGES_PER_FRAME;
        for part in runs(mask) {
            let _ = memory::advise(
                region.extent(&(first + part.start..first + part.end)),
                Advice::Split,
            );
        }
    }

    fn discard_span_tables(&self) {
        let (region, frames) = (self.region(), frames_within(&self.range()));
        let used = |locked: Locked| frames.clone().any(|index| locked.map.frame(index).sheets > 0);
        if used(region.lock()) {
            // SAFETY: no span lies in these frames, and a new span writes all that it reads.
            let _ = unsafe { memory::discard(region.span_tables(&frames)) };
        }
    }

    /// Locked memory can't be discarded, but it can be unmapped.
    fn unmap_whole_frames(self) -> usize {
        let whole = pages_of(&frames_within(&self.range()));
        if whole.is_empty() {
            return self.put_back();
        }
        let (before, middle, after) = self.isolate(&whole);
        before.map_or(0, Self::put_back) + after.map_or(0, Self::put_back) + middle.unmap()
    }

    /// Unmaps a run of whole frames, and returns the bytes given back.
    fn unmap(self) -> usize {
        // SAFETY: the pages are this run's, and it ends here.
        match unsafe { memory::unmap(self.extent()) } {
            Ok(()) => self.forget(),
            Err(_) => self.put_back(),
        }
    }

    /// Records that a run of whole frames is no longer mapped, and returns the bytes refunded.
    pub(super) fn forget(self) -> usize {
        let (region, pages) = (self.region(), self.range());
        self.discard_span_tables();
        region.arena.counters.mapped.fetch_sub(self.extent().len, Relaxed);
        let mut locked = region.lock();
        let bytes = locked.cool(&pages);
        locked.map.set_backing(&frames_over(&pages), Backing::Unmapped);
        bytes
    }

    /// Gives a large block that has been copied elsewhere, or part of one, straight to the kernel.
    pub fn release_now(self) {
        let (region, pages) = (self.region(), self.range());
        self.release();
        let mut rest = pages_of(&frames_within(&pages));
        while region.purge_step(&mut rest, Scope::All).is_some() {}
    }
}
