//! The nursery: an arena's first frames, which stay on small pages while the program is small.

use crate::node::arena::Want;
use crate::node::grow::Manner;
use crate::node::region::Region;
use crate::node::{Arena, Run, budget};
use crate::policy::page_map::{Backing, Fit, WHOLE, frames_over, pages_of};
use crate::policy::units::{FRAME, NURSERY_FRAMES, NURSERY_HELD_MAX, PAGE};
use crate::sys::clock;
use crate::sys::memory::{self, Advice};
use core::sync::atomic::Ordering::Relaxed;

impl Arena {
    /// Takes a run from the nursery, if the arena has not outgrown it. This asks the system
    /// nothing, so a small program starts quickly.
    pub fn take_from_nursery(&'static self, want: Want) -> Option<Run> {
        let held = || self.small_bytes() + self.counters.large.load(Relaxed);
        if self.has_left_nursery.load(Relaxed) || held() + want.pages.bytes() > NURSERY_HELD_MAX {
            return None;
        }
        let region = self.regions.get().or_else(|| self.first_region(&self.mapping.lock()));
        let mut locked = region.filter(|region| want.suits(region))?.lock();
        let pages = want
            .find(&locked, Fit::Any)
            .filter(|pages| frames_over(pages).end <= NURSERY_FRAMES)?;
        let claim = locked.claim(&pages, want, Manner::SPARING).ok()?;
        drop(locked);
        Some(claim.prepare(want, Manner::SPARING))
    }

    /// Ends the nursery when the arena first grows.
    pub(super) fn leave_nursery(&'static self, manner: Manner) {
        if self.has_left_nursery.load(Relaxed) || self.has_left_nursery.swap(true, Relaxed) {
            return;
        }
        let Some(region) = self.regions.get().filter(|_| manner.huge) else { return };
        for index in 0..NURSERY_FRAMES {
            region.collapse_if_well_used(index, manner);
            region.bar_if_unused(index);
        }
    }
}

impl Region {
    /// What was allocated first is often used most, and deserves a huge page.
    fn collapse_if_well_used(&'static self, index: usize, manner: Manner) {
        let (pages, now) = (pages_of(&(index..index + 1)), clock::millis());
        let mut locked = self.lock();
        let cold = locked.map.frame(index).resident.count_zeros() as usize;
        if cold > pages.len() * 3 / 4 || budget::charge(cold * PAGE).is_err() {
            return;
        }
        locked.map.set_backing(&(index..index + 1), Backing::Huge);
        locked.edit(&pages, |frame, _| (frame.resident, frame.freed_at) = (WHOLE, now));
        drop(locked);
        manner.advise(self.extent(&pages));
        // An older kernel gets round to it by itself.
        let _ = memory::advise(self.extent(&pages), Advice::Collapse);
    }

    /// The nursery is a dead end: stock there fits no chunk, and a block that grows there must move.
    fn bar_if_unused(&'static self, index: usize) {
        let (pages, mut locked) = (pages_of(&(index..index + 1)), self.lock());
        if Fit::Cold.pages(locked.map.frame(index)) != WHOLE {
            return;
        }
        locked.edit(&pages, |frame, _| frame.free = 0);
        locked.map.set_backing(&(index..index + 1), Backing::Barred);
        drop(locked);
        self.arena.counters.mapped.fetch_sub(FRAME, Relaxed);
        // SAFETY: the frame was free, and nobody can take it now.
        let _ = unsafe { memory::unmap(self.extent(&pages)) };
    }
}
