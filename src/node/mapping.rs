//! Maps frames: place, then advise, and only then let anyone fault them in.

use crate::node::arena::{Purpose, Want};
use crate::node::budget::{self, Shortage};
use crate::node::grow::Manner;
use crate::node::region::Region;
use crate::node::settings::{self, settings};
use crate::node::{Arena, Run, fallback};
use crate::policy::margins::map_ahead;
use crate::policy::page_map::{Backing, Fit, Frame, WHOLE, frames_over, pages_of};
use crate::policy::units::{FRAME, FRAMES_PER_REGION, NURSERY_FRAMES, PAGES_PER_FRAME, Pages};
use crate::report::Fallback;
use crate::sys::call::Errno;
use crate::sys::clock;
use crate::sys::memory::{self, Source};
use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;

const TAKEN: Errno = Errno(libc::EEXIST);

fn is_unmapped(frame: &Frame) -> bool {
    frame.backing == Backing::Unmapped
}

impl Arena {
    /// Makes the first region, with its nursery, unless there is one. Takes the mapping lock's guard.
    pub(super) fn first_region(&'static self, _mapping: &()) -> Option<&'static Region> {
        self.regions.get().or_else(|| {
            let region = Region::new(self)?;
            // Without a nursery, small blocks start on huge pages.
            let _ = region.map_frames(&(0..NURSERY_FRAMES), Manner::SPARING);
            // The gap keeps the first large block from starting on the nursery's small pages.
            region.lock().map.set_backing(&(NURSERY_FRAMES..NURSERY_FRAMES + 1), Backing::Barred);
            self.regions.set(region);
            Some(region)
        })
    }

    /// Maps enough for `want` to fit. Other threads may get there first, so the caller tries again,
    /// unless the mapping was faulted in at once and the run comes with it.
    pub(super) fn map_more(
        &'static self,
        want: Want,
        fit: Fit,
        manner: Manner,
    ) -> Result<Option<Run>, Shortage> {
        let guard = self.mapping.lock();
        let mut region = self.first_region(&guard).ok_or(Shortage::System)?;
        if self
            .regions()
            .any(|region| want.suits(region) && want.find(&region.lock(), fit).is_some())
        {
            return Ok(None);
        }
        // Two new regions in a row that have no room would be followed by thousands.
        let mut fresh_regions = 0..2;
        loop {
            if want.suits(region) {
                if let Some(run) = region.map_populated(want, manner) {
                    return Ok(Some(run));
                }
                if region.map_vacancy(want, fit, manner).map_err(|_| Shortage::System)? {
                    return Ok(None);
                }
                if want.at.is_some() {
                    return Err(Shortage::System);
                }
            }
            if region.next.get().is_none() {
                region.next.set(
                    fresh_regions.next().and_then(|_| Region::new(self)).ok_or(Shortage::System)?,
                );
            }
            region = region.next.get().ok_or(Shortage::System)?;
        }
    }
}

impl Run {
    /// A request for the pages that would make this block `pages` long, if nothing uses them.
    pub fn continuation(&self, pages: Pages) -> Option<Want> {
        let more = Pages(pages.0 - self.pages().0);
        let want = Want { at: Some(self.extent().end()), ..Want::new(more, Purpose::Block(pages)) };
        self.region().vacancy(want, Fit::Any).map(|_| want)
    }
}

impl Region {
    /// Maps what is missing from the lowest stretch of frames that could hold `want`, and some
    /// more. Returns false if there is no such stretch.
    fn map_vacancy(&'static self, want: Want, fit: Fit, manner: Manner) -> Result<bool, Errno> {
        let mut ahead = match settings::addresses_are_scarce() {
            true => 0,
            false => map_ahead(self.arena.counters.mapped.load(Relaxed)) / FRAME,
        };
        'search: while let Some(needed) = self.vacancy(want, fit) {
            let mut rest = needed.start..FRAMES_PER_REGION.min(needed.end + ahead);
            while let Some(frames) = self.unmapped(&rest).filter(|frames| frames.start < needed.end)
            {
                match self.map_frames(&frames, manner) {
                    Ok(()) => rest.start = frames.end,
                    Err(_) if frames.end > needed.end => {
                        ahead = 0;
                        continue 'search;
                    }
                    Err(TAKEN) => {
                        self.lock().map.set_backing(&frames, Backing::Barred);
                        continue 'search;
                    }
                    Err(error) => return Err(error),
                }
            }
            return Ok(true);
        }
        Ok(false)
    }

    /// Frames that will hold `want` once they are all mapped.
    fn vacancy(&'static self, want: Want, fit: Fit) -> Option<Range<usize>> {
        let locked = self.lock();
        let Some(pages) = want.fixed_range() else {
            let (count, align) =
                (want.pages.0.div_ceil(PAGES_PER_FRAME), want.align.div_ceil(PAGES_PER_FRAME));
            return locked.map.find_frames(count, align, |frame| {
                is_unmapped(frame) || fit.pages(frame) == WHOLE
            });
        };
        let taken = |frame: &Frame| if is_unmapped(frame) { 0 } else { !frame.free };
        let frames = frames_over(&pages);
        (frames.end <= FRAMES_PER_REGION && locked.map.stretch(&pages, 1, taken).is_none())
            .then_some(frames)
    }

    /// The first unmapped frames in a row among `frames`.
    fn unmapped(&'static self, frames: &Range<usize>) -> Option<Range<usize>> {
        let pick = |frame: &Frame| if is_unmapped(frame) { WHOLE } else { 0 };
        self.lock()
            .map
            .stretch(&pages_of(frames), usize::MAX, pick)
            .map(|pages| frames_over(&pages))
    }

    /// Maps `frames`, and only then their metadata, which is never unmapped: a request that the
    /// kernel refuses must not use up the addresses that are left.
    fn map_described(&self, frames: &Range<usize>, source: Source) -> Result<(), Errno> {
        let extent = self.extent(&pages_of(frames));
        memory::map_at(extent, source)?;
        // SAFETY: nobody else knows of the mapping yet.
        self.describe(frames.end).inspect_err(|_| _ = unsafe { memory::unmap(extent) })
    }

    fn map_frames(&'static self, frames: &Range<usize>, manner: Manner) -> Result<(), Errno> {
        let extent = self.extent(&pages_of(frames));
        self.map_described(frames, Source::Lazy)?;
        settings::note_fresh_mapping(extent.start);
        settings().plan.place(extent, self.arena.site);
        manner.advise(extent);
        self.arena.counters.mapped.fetch_add(extent.len, Relaxed);
        let mut locked = self.lock();
        locked.map.set_backing(frames, manner.backing());
        locked.edit(&pages_of(frames), |frame, _| frame.free = WHOLE);
        Ok(())
    }

    /// Maps a run that is resident from the start, where that gives the right pages: from a
    /// hugetlb pool, or for a reserve of small pages that needs no placing.
    fn map_populated(&'static self, want: Want, manner: Manner) -> Option<Run> {
        let (source, backing, unit) = match settings::hugetlb_size() {
            Some(size) => (Source::Hugetlb(size), Backing::Hugetlb, size / FRAME),
            None if want.purpose == Purpose::Reserve
                && settings::populates_on_mapping(manner.huge) =>
            {
                (Source::Populated, Backing::Small, 1)
            }
            None => return None,
        };
        let frames = match want.fixed_range() {
            Some(_) => {
                let missing = self.unmapped(&self.vacancy(want, Fit::Resident)?)?;
                let whole = missing.start / unit * unit..missing.end.next_multiple_of(unit);
                self.unmapped(&whole).filter(|frames| *frames == whole)?
            }
            None => {
                let count = want.pages.0.div_ceil(PAGES_PER_FRAME).next_multiple_of(unit);
                self.lock().map.find_frames(
                    count,
                    unit.max(want.align / PAGES_PER_FRAME),
                    is_unmapped,
                )?
            }
        };
        let (pages, extent) = (pages_of(&frames), self.extent(&pages_of(&frames)));

        budget::charge(extent.len).ok()?;
        let mapped = self.map_described(&frames, source).and_then(|()| {
            if source == Source::Populated {
                manner.advise(extent);
                return Ok(());
            }
            settings().plan.populate_pooled(extent, self.arena.site).inspect_err(|_| {
                // SAFETY: nobody else knows of the mapping yet.
                let _ = unsafe { memory::unmap(extent) };
            })
        });
        if backing == Backing::Hugetlb {
            fallback::note(Fallback::NoHugetlb, mapped.is_err());
        }
        mapped.inspect_err(|_| budget::refund(extent.len)).ok()?;

        let counters = &self.arena.counters;
        counters.mapped.fetch_add(extent.len, Relaxed);
        counters.prefaulted(want.purpose).fetch_add(extent.len as u64, Relaxed);
        let (now, mut locked) = (clock::millis(), self.lock());
        locked.map.set_backing(&frames, backing);
        locked.edit(&pages, |frame, _| {
            (frame.free, frame.resident, frame.freed_at) = (WHOLE, WHOLE, now)
        });
        let wanted = want.fixed_range().unwrap_or(pages.start..pages.start + want.pages.0);
        let run =
            locked.map.accepts(Fit::Resident, &wanted).then(|| locked.take(&wanted, want.sheets()));
        drop(locked);
        self.arena.note_peak();
        run.inspect(|_| self.arena.note_taken(want, true))
    }
}
