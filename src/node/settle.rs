//! Finds out what became of a large block that was handed out unfaulted.
//!
//! Such a block counts as resident while the program holds it, though it may never be touched.
//! When it is freed, the frames that were not used become cold again, so that nobody takes them
//! for resident or has to clear them. So do frames that the kernel put on another node.

use crate::node::Run;
use crate::node::region::Region;
use crate::node::settings::settings;
use crate::policy::page_map::{Backing, WHOLE, frames_within, pages_of};
use crate::policy::units::{FRAME, KIB};
use crate::sys::memory;
use core::ops::Range;

impl Run {
    /// Frees a block that lies in unsure frames.
    pub(super) fn settle(mut self, now: u64) {
        let region = self.region();
        let mut rest = frames_within(&self.range());
        while let Some(frames) = region.next_unused(&mut rest) {
            let (used, unused, later) = self.isolate(&pages_of(&frames));
            let mut locked = region.lock();
            used.into_iter().for_each(|used| locked.put(used, now));
            // Should the kernel refuse to discard them, the frames must not pass for zeroes.
            locked.edit(&unused.range(), |frame, _| frame.dirty = WHOLE);
            drop(locked);
            unused.discard();
            let Some(later) = later else { return };
            self = later;
        }
        region.lock().put(self, now);
    }

    /// Returns a new block of whole frames to being unfaulted, and says whether that worked.
    pub(super) fn discard_in_place(&self) -> bool {
        let mut pooled = false;
        self.region().lock().edit(&self.range(), |frame, _| {
            frame.unsure = frame.backing != Backing::Hugetlb;
            pooled |= !frame.unsure;
        });
        // SAFETY: the pages are this run's, and nothing has been put in them yet.
        !pooled && unsafe { memory::discard(self.extent()) }.is_ok()
    }
}

impl Region {
    /// The first of `frames` in a row that are not worth keeping, all part of a block in hand.
    fn next_unused(&'static self, frames: &mut Range<usize>) -> Option<Range<usize>> {
        let mut unused: Option<Range<usize>> = None;
        for index in frames.by_ref() {
            match (self.is_unused(index), &mut unused) {
                (true, Some(unused)) => unused.end += 1,
                (true, None) => unused = Some(index..index + 1),
                (false, Some(_)) => break,
                (false, None) => {}
            }
        }
        unused
    }

    /// Whether an unsure frame is mostly not resident, or lies on the wrong node.
    fn is_unused(&'static self, index: usize) -> bool {
        let pages = pages_of(&(index..index + 1));
        let mut unsure = false;
        self.lock().edit(&pages, |frame, _| unsure = core::mem::take(&mut frame.unsure));
        let (start, mut report) = (self.extent(&pages).start, [0; FRAME / (4 * KIB)]);
        let report = &mut report[..FRAME / settings().page_size];
        if !unsure || memory::residency(start, report).is_err() {
            return false;
        }
        let resident = report.iter().filter(|&&page| page & 1 == 1).count();
        resident < report.len() / 2 || self.arena.is_astray(start)
    }
}
