//! A request for a run, and its answer.

use super::region::{Locked, Region};
use super::run::Run;
use crate::policy::band::Band;
use crate::policy::page_map::{Fit, WHOLE, pages_of};
use crate::policy::units::{PAGES_PER_HUGE_PAGE, Pages};
use core::ops::Range;

/// What a run is wanted for.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Purpose {
    /// A span that needs so many sheets of its table.
    Span(u8),
    /// A large block, or the end of one.
    Block,
    /// To be prefaulted by the helper and freed.
    Stock,
    /// To be prefaulted by `reserve` and freed.
    Reserve,
}

/// A request for a run.
#[derive(Clone, Copy)]
pub struct Want {
    pub pages: Pages,
    /// How much of them the program can write.
    pub bytes: usize,
    /// In pages.
    pub align: usize,
    /// How many free pages behind the run are to be kept for it to grow into.
    pub room: Pages,
    pub purpose: Purpose,
    pub band: Band,
    /// It must read as zeroes.
    pub is_zeroed: bool,
    /// Its pages are left to their first touch, which may be on any node.
    pub is_untouched: bool,
    /// Threads on several nodes may write it, in parts too short for huge pages.
    pub is_divided: bool,
    /// It may grow in so many regions of a kind, to get round those in which other threads are busy.
    pub lanes: usize,
    /// The page that the run must start at, to lengthen the one before it.
    at: Option<(&'static Region, usize)>,
}

/// A run, and where its pages came from.
pub struct Taken {
    pub run: Run,
    pub source: Source,
    /// The bytes of it that have filled gaps in huge pages that were split.
    pub patched: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Source {
    /// They have been used before.
    Reused,
    /// They are resident because the user has asked for that.
    Reserved,
    /// The heap has bet on so many bytes of them being written, with huge pages or by prefaulting.
    Bet(usize),
    /// They are small pages, of which so many bytes are untouched.
    Thin(usize),
}

impl Want {
    pub const fn new(bytes: usize, purpose: Purpose, band: Band) -> Self {
        Self {
            pages: Pages::holding(bytes),
            bytes,
            align: 1,
            room: Pages(0),
            purpose,
            band,
            is_zeroed: false,
            is_untouched: false,
            is_divided: false,
            lanes: 1,
            at: None,
        }
    }

    /// A request for `more` pages right behind `run`.
    pub fn behind(run: &Run, more: Pages) -> Self {
        let at = Some((run.region(), run.range().end));
        Self { at, ..Self::new(more.bytes(), Purpose::Block, Band::GROWTH) }
    }

    /// The only region that will do, if there is one.
    pub(super) fn region(&self) -> Option<&'static Region> {
        self.at.map(|(region, _)| region)
    }

    /// Whether it may be placed anywhere, next to others of its kind.
    pub fn is_packed(&self) -> bool {
        self.at.is_none() && self.room.0 == 0
    }

    /// Whether it asks for a place, and something else is there.
    pub fn is_blocked(&self) -> bool {
        self.at.is_some_and(|(region, first)| {
            region.lock().any(&(first..first + self.pages.0), |it| !it.free)
        })
    }

    #[inline]
    pub(super) fn find(&self, locked: &Locked, fit: Fit) -> Option<Range<usize>> {
        let map = &locked.map;
        if let Some((region, first)) = self.at {
            let pages = first..first + self.pages.0;
            let is_there = core::ptr::eq(region, locked.region) && pages.end <= map.pages().end;
            let unfit = |huge: &_| !fit.pages_or_promised(huge);
            return (is_there && !locked.any(&pages, unfit)).then_some(pages);
        }
        if self.purpose == Purpose::Stock {
            let count = self.pages.0.div_ceil(PAGES_PER_HUGE_PAGE);
            let found =
                map.find_huge_pages(count, 1, |it| it.decommitted() & !it.promised == WHOLE);
            return found.map(|huge_pages| pages_of(&huge_pages));
        }
        map.find(fit, self.pages.0 + self.room.0, self.align)
            .map(|it| it.start..it.end - self.room.0)
    }

    /// How many sheets of their span tables its pages need.
    pub(super) fn sheets(&self) -> u8 {
        if let Purpose::Span(sheets) = self.purpose { sheets } else { 0 }
    }

    /// Takes `pages`, which start with those that [`Self::find`] gave under the same lock.
    #[inline]
    pub(super) fn take(&self, locked: &mut Locked, pages: &Range<usize>, sheets: u8) -> Run {
        if !self.is_packed() {
            locked.edit(pages, |huge, mask| huge.promised &= !mask);
            let room = pages.end..pages.start + self.pages.0 + self.room.0;
            locked.edit(&room, |huge, mask| huge.promised |= mask);
        }
        Run::take(locked, pages, sheets)
    }
}
