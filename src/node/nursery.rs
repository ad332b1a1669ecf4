//! The nursery: an arena's first frames, which stay on small pages while the program is small.

use crate::node::arena::{Purpose, Want};
use crate::node::grow::Manner;
use crate::node::region::Region;
use crate::node::{Arena, Run, budget};
use crate::policy::page_map::{Backing, Fit, Frame, WHOLE, frames_over, pages_of};
use crate::policy::units::{FRAME, NURSERY_FRAMES, NURSERY_HELD_MAX, PAGE};
use crate::sys::clock;
use crate::sys::memory::{self, Advice};
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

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

    /// Ends the nursery when the arena first grows. Its frames become huge pages once there is a use
    /// for the rest of them, which a program that grows by large blocks alone does not have.
    pub(super) fn leave_nursery(&'static self, want: Want, manner: Manner) {
        let is_first = |done: &AtomicBool| !done.load(Relaxed) && !done.swap(true, Relaxed);
        let is_leaving = is_first(&self.has_left_nursery);
        let Some(region) = self.regions.get().filter(|_| manner.huge) else { return };
        if is_leaving {
            (0..NURSERY_FRAMES).for_each(|index| region.bar_if_unused(index));
        }
        if matches!(want.purpose, Purpose::Span(_)) && is_first(&self.has_collapsed_nursery) {
            // Pages that a purge gave back meanwhile would be filled in again, uncharged.
            let _chores = self.chores.lock();
            (0..NURSERY_FRAMES).for_each(|index| region.collapse(index, manner));
        }
    }
}

impl Region {
    /// What was allocated first is often used most, and deserves a huge page.
    fn collapse(&'static self, index: usize, manner: Manner) {
        let (pages, now) = (pages_of(&(index..index + 1)), clock::millis());
        let mut locked = self.lock();
        let Frame { backing, resident, .. } = *locked.map.frame(index);
        let is_in_use = matches!(backing, Backing::Small | Backing::Huge) && resident != 0;
        if !is_in_use || budget::charge(resident.count_zeros() as usize * PAGE).is_err() {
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
