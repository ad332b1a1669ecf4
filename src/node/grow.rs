//! Makes cold pages resident: claims them under the region's lock, then advises and prefaults
//! them outside it.

use crate::node::arena::{Purpose, Want};
use crate::node::budget::{self, Shortage};
use crate::node::desk::announce_idle_memory;
use crate::node::region::{Locked, Region};
use crate::node::settings::{self, settings};
use crate::node::{Arena, Run, fallback};
use crate::policy::page_map::{Backing, Fit, Frame, WHOLE, pages_of, split};
use crate::policy::units::{FRAME, PAGE, PAGES_PER_FRAME};
use crate::report::Fallback;
use crate::sys::call::Errno;
use crate::sys::clock;
use crate::sys::memory::{self, Advice, Extent};
use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;

/// A region with this many seams gets no more that it can do without. The kernel allows a process
/// 65,530 mappings, and slows down well before that.
pub(super) const SEAMS_MAX: usize = 400;

/// How fresh pages are treated.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct Manner {
    pub huge: bool,
    pub prefault: bool,
}

impl Manner {
    /// Only what the program touches becomes resident.
    pub const SPARING: Self = Self { huge: false, prefault: false };

    /// The manner for a request while memory is plentiful.
    pub fn usual(dense: bool) -> Self {
        match settings().options.prefault != Some(false) {
            true => Self { huge: settings::wants_huge_pages(), prefault: dense },
            false => Self::SPARING,
        }
    }

    pub(super) fn backing(self) -> Backing {
        if self.huge { Backing::Huge } else { Backing::Small }
    }

    pub(super) fn advise(self, extent: Extent) {
        // Without the advice, memory is merely slower or less sparing.
        let _ =
            memory::advise(extent, if self.huge { Advice::HugePages } else { Advice::SmallPages });
    }
}

/// A run whose pages are charged, and what remains to be done about the cold ones.
pub(super) struct Claim {
    run: Run,
    /// From the first page that was cold to the last.
    cold: Range<usize>,
    /// The frames whose advice must change.
    readvise: Range<usize>,
    charged: usize,
}

/// Widens `hull` to take in `more`, which lies higher.
fn widen(hull: &mut Range<usize>, more: Range<usize>) {
    *hull = if Range::is_empty(hull) { more } else { hull.start..more.end };
}

impl Locked {
    /// Charges and takes free `pages`.
    ///
    /// One touch makes a whole huge page resident, so a cold frame that gets huge advice is charged
    /// whole, and its other pages become stock. A frame that is partly resident has small pages
    /// and keeps them until it is full again.
    pub(super) fn claim(
        &mut self,
        pages: &Range<usize>,
        want: Want,
        manner: Manner,
    ) -> Result<Claim, Shortage> {
        let may_split = self.map.seams() < SEAMS_MAX;
        let goes_huge = |frame: &Frame, mask: u64| {
            manner.huge
                && (frame.resident == 0 || frame.resident | mask == WHOLE)
                && (may_split || frame.backing == Backing::Huge)
        };
        let warmed = |frame: &Frame, mask: u64| {
            Fit::Cold.pages(frame) & if goes_huge(frame, mask) { WHOLE } else { mask }
        };

        let (mut cold, mut readvise, mut charged) = (0..0, 0..0, 0);
        for (index, mask) in split(pages) {
            let (frame, first) = (self.map.frame(index), index * PAGES_PER_FRAME);
            let warmed = warmed(frame, mask);
            if warmed == 0 {
                continue;
            }
            charged += warmed.count_ones() as usize * PAGE;
            widen(
                &mut cold,
                first + warmed.trailing_zeros() as usize
                    ..first + 64 - warmed.leading_zeros() as usize,
            );
            if frame.backing != manner.backing() && (goes_huge(frame, mask) || !manner.huge) {
                widen(&mut readvise, index..index + 1);
            }
        }
        budget::charge(charged)?;

        let now = clock::millis();
        self.edit(pages, |frame, mask| {
            let warmed = warmed(frame, mask);
            if warmed != 0 {
                frame.resident |= warmed;
                frame.unsure |= !manner.prefault;
                frame.freed_at = now;
            }
        });
        for index in readvise.clone() {
            if self.map.frame(index).backing != Backing::Hugetlb {
                self.map.set_backing(&(index..index + 1), manner.backing());
            }
        }
        Ok(Claim { run: self.take(pages, want.sheets()), cold, readvise, charged })
    }
}

impl Claim {
    pub(super) fn prepare(self, want: Want, manner: Manner) -> Run {
        let (region, arena) = (self.run.region(), self.run.region().arena);
        if !self.readvise.is_empty() {
            manner.advise(region.extent(&pages_of(&self.readvise)));
        }
        // The helper can start on the next request while this thread prefaults the present one.
        arena.note_taken(want, self.charged > 0);
        // Pages that count as resident may never have been touched, and `reserve` must be sure.
        let unfaulted = if want.purpose == Purpose::Reserve { self.run.range() } else { self.cold };
        if manner.prefault && !unfaulted.is_empty() {
            self.run.prefault(region.extent(&unfaulted), manner);
            arena.counters.prefaulted(want.purpose).fetch_add(self.charged as u64, Relaxed);
        }
        arena.note_peak();
        self.run
    }
}

impl Run {
    /// Faults in `cold`, which overlaps the run in every frame that it touches.
    ///
    /// A touch takes only its mapping's lock, where populating takes the address space's, so the
    /// huge pages are touched. Populating then has work only where the kernel gave small ones.
    fn prefault(&self, cold: Extent, manner: Manner) {
        let own = self.extent();
        let own = Extent::between(own.start.max(cold.start), own.end().min(cold.end()));
        let page_size = settings().page_size;
        // SAFETY: the pages are this run's, and nobody has written anything of value to them.
        let touch = |stride: usize| unsafe { memory::touch(own, stride) };
        if manner.huge {
            touch(FRAME);
            self.region().arena.fetch_strays(own);
        }
        let result = memory::advise(cold.grown_to(page_size), Advice::Populate);
        // Any other error is a shortage, which touching would only make worse.
        let refused = matches!(result, Err(Errno(libc::EINVAL | libc::EPERM | libc::ENOSYS)));
        fallback::note(Fallback::NoPopulate, refused);
        if refused {
            touch(page_size);
        }
    }

    /// Frees a run that was taken only to be prefaulted.
    pub fn shelve(self, purpose: Purpose) {
        let now = clock::millis();
        self.region().lock().edit(&self.range(), |frame, mask| {
            frame.free |= mask;
            frame.reserved |= if purpose == Purpose::Reserve { mask } else { 0 };
            frame.unsure &= mask != WHOLE;
            frame.freed_at = now;
        });
        announce_idle_memory();
    }
}

impl Arena {
    /// Takes the lowest run that fits, mapping more if none does, and makes it resident.
    pub fn grow(&'static self, want: Want, manner: Manner) -> Result<Run, Shortage> {
        self.leave_nursery(want, manner);
        loop {
            let fit = match want.purpose {
                Purpose::Stock => Fit::Cold,
                Purpose::Reserve if self.longest_idle() >= want.pages => Fit::Resident,
                _ => Fit::Any,
            };
            let claim_in = |region: &'static Region| {
                let mut locked = region.lock();
                want.find(&locked, fit).map(|pages| locked.claim(&pages, want, manner))
            };
            if let Some(claim) =
                self.regions().filter(|region| want.suits(region)).find_map(claim_in)
            {
                return claim.map(|claim| claim.prepare(want, manner));
            }
            if let Some(run) = self.map_more(want, fit, manner)? {
                return Ok(run);
            }
        }
    }
}
