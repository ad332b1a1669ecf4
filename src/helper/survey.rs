//! Watches memory being written that was handed out on small pages.
//!
//! A program that takes all its buffers first makes no call while it fills them. So the helper looks
//! at how the process grows, at lengthening intervals, and then at where. A band whose huge pages'
//! worths are being filled has the rest advised huge, as a loan: once the process has grown by the
//! credit, the advice is withdrawn until small pages have borne witness again.

use crate::pages::survey;
use crate::policy::band::Band;
use crate::policy::credit::{Credit, Mark, is_dense};
use crate::policy::units::{HUGE_PAGE, KIB, MIB, REGION};
use crate::process::settings::settings;
use crate::process::{budget, huge_pages};
use crate::supply::{evidence, page_cache, writers};
use crate::sys::memory::{self, Extent};
use crate::sys::{clock, pagemap};
use core::time::Duration;

/// After so long without growth, or the decay time if that is shorter, the watch ends.
const PATIENCE: Duration = Duration::from_secs(10);

/// After so long without growth a loan ends, and there is time to collapse.
const LULL: Duration = Duration::from_millis(20);

/// The time between looks is a sixteenth of that since the latest growth, within these bounds.
const SOONEST: Duration = Duration::from_micros(500);
const LATEST: Duration = Duration::from_millis(50);

/// It is no more than this just after new blocks have been handed out.
const AFTER_A_CALL: Duration = Duration::from_millis(4);

/// Growth between scans. It doubles with each that leads to nothing.
const LEAST_GROWTH: usize = HUGE_PAGE;
const MOST_GROWTH: usize = 64 * MIB;

/// Less than so many untouched huge pages are not worth a watch.
const WORTH_WATCHING: u32 = 4;

/// So many huge pages are looked at for collapsing before other work has its turn.
const LOOKS_PER_TURN: usize = 8;

/// How many of a band's huge pages are in each state.
#[derive(Clone, Copy, Default)]
struct Tally {
    untouched: u32,
    begun: u32,
    filled: u32,
    /// The start of the last of those that are filled.
    last_filled: usize,
    /// The start and the end of those in one region that have been touched, if that chose their node.
    touched: [usize; 2],
}

type Tallies = [Tally; Band::COUNT];

fn scan() -> Option<Tallies> {
    let (pagemap, mut tallies) = (evidence::open_pagemap(Band::NONE)?, [Tally::default(); _]);
    survey::each_huge_page(|band, extent, may_stray| {
        let (tally, written) = (&mut tallies[band.index()], pagemap.written(extent));
        if may_stray && written > 0 {
            tally.touched = match tally.touched {
                [0, _] => [extent.start, extent.end()],
                [start, _] if start / REGION == extent.start / REGION => [start, extent.end()],
                elsewhere => elsewhere,
            };
        }
        *match written {
            0 => &mut tally.untouched,
            written
                if is_dense(written, HUGE_PAGE) && (pagemap.is_exact() || !band.is_zeroed()) =>
            {
                tally.last_filled = extent.start;
                &mut tally.filled
            }
            _ => &mut tally.begun,
        } += 1;
    });
    Some(tallies)
}

pub struct Surveyor {
    /// When the watch ends.
    until: Duration,
    resident: usize,
    grew_at: Duration,
    /// The growth since the latest scan, and how much calls for the next.
    grown: usize,
    enough: usize,
    /// The process's faults at the latest look, and how much of that growth they could have brought
    /// on small pages.
    faults: Option<usize>,
    grown_small: usize,
    scan_after: Duration,
    /// What a scan is compared with.
    baseline: Tallies,
    credit: Credit,
    is_lending: bool,
    /// A loan has just run out while its pages were being filled.
    was_used_up: bool,
    /// The growth that has not yet called for collapsing.
    uncollapsed: usize,
    /// Some huge pages may be full, and since when.
    collapse_since: Option<Duration>,
}

impl Surveyor {
    pub fn new() -> Self {
        Self {
            until: Duration::ZERO,
            resident: 0,
            grew_at: Duration::ZERO,
            grown: 0,
            enough: LEAST_GROWTH,
            faults: None,
            grown_small: 0,
            scan_after: Duration::ZERO,
            baseline: [Tally::default(); _],
            credit: Credit::NONE,
            is_lending: false,
            was_used_up: false,
            uncollapsed: 0,
            collapse_since: None,
        }
    }

    /// Does what is due. Returns the time until more is, or `None` if nothing will be.
    pub fn work(&mut self) -> Option<Duration> {
        let now = clock::precise();
        let is_called = evidence::take_survey_call();
        if is_called {
            if now >= self.until {
                // What was written before the watch began counts as growth.
                (self.resident, self.faults, self.enough) = (0, None, LEAST_GROWTH);
            }
            self.grew_at = self.grew_at.max(now.saturating_sub(16 * AFTER_A_CALL));
            self.keep_watching(now);
        }
        if is_called || now < self.until || self.is_lending {
            self.watch(now);
        }
        let calm = now - self.grew_at;
        if self
            .collapse_since
            .is_some_and(|since| !self.is_lending && (calm >= LULL || now - since >= 50 * LULL))
        {
            self.collapse();
            return Some(Duration::ZERO);
        }
        match now < self.until || self.is_lending {
            true => Some((calm / 16).clamp(SOONEST, LATEST)),
            false => self.collapse_since.map(|_| LULL),
        }
    }

    fn keep_watching(&mut self, now: Duration) {
        let is_learning = settings().options.prefault.is_none();
        self.until = now
            + if is_learning { PATIENCE.min(settings().decay().time()) } else { Duration::ZERO };
    }

    fn watch(&mut self, now: Duration) {
        let resident = pagemap::anonymous_bytes().unwrap_or(0);
        let growth = resident.saturating_sub(core::mem::replace(&mut self.resident, resident));
        let before = core::mem::replace(&mut self.faults, pagemap::faults());
        let faults = self.faults.map_or(usize::MAX, |now| now - before.unwrap_or(now).min(now));
        if growth >= 64 * KIB {
            self.grew_at = now;
        }
        self.uncollapsed += growth;
        if self.uncollapsed >= HUGE_PAGE {
            (self.uncollapsed, self.collapse_since) = (0, self.collapse_since.or(Some(now)));
        }
        if self.is_lending {
            // The other half of the credit is for what is written before the next look.
            self.credit.owed += growth;
            self.was_used_up = self.credit.owed > self.credit.left();
            if self.was_used_up || now - self.grew_at > LULL {
                self.withdraw();
                self.baseline = scan().unwrap_or(self.baseline);
            }
            return;
        }
        self.grown += growth;
        self.grown_small += growth.min(faults.saturating_mul(settings().page_size));
        if self.grown >= self.enough && now >= self.scan_after {
            match scan() {
                Some(tallies) => self.judge(&tallies, now),
                None => self.until = now,
            }
            // Scans take no more than half the time.
            self.scan_after = 2 * clock::precise() - now;
        }
    }

    /// Each thread that writes has one huge page begun. A band that is thin has many. One that has huge
    /// pages by the program's own advice, as with NumPy, would lose that at the end of a loan.
    fn judge(&mut self, tallies: &Tallies, now: Duration) {
        let change = |band: Band| {
            let (after, before) = (tallies[band.index()], self.baseline[band.index()]);
            (after.filled.saturating_sub(before.filled), after.begun.saturating_sub(before.begun))
        };
        let mut deserving = [false; Band::COUNT];
        for band in Band::all() {
            let ((filled, begun), tally) = (change(band), tallies[band.index()]);
            let touched = Extent::between(tally.touched[0], tally.touched[1]);
            deserving[band.index()] = filled > 0
                && filled >= 3 * begun
                && tally.untouched > 0
                && !memory::takes_huge_pages(Extent::new(tally.last_filled, HUGE_PAGE))
                && writers::may_lend(band, tally.filled as usize * HUGE_PAGE, touched);
        }
        let deserves = |band: Band| deserving[band.index()];
        let (filled, begun) =
            Band::all().map(change).fold((0, 0), |sum, it| (sum.0 + it.0, sum.1 + it.1));
        let may_lend = || {
            huge_pages::are_available()
                && budget::read_headroom().to_prefault > 0
                && page_cache::all_have_huge_pages()
        };
        // Where the kernel can't tell of such advice, the count of faults mostly does.
        let is_on_small_pages =
            core::mem::take(&mut self.was_used_up) || 3 * self.grown_small >= 2 * self.grown;
        if is_on_small_pages && Band::all().any(deserves) && may_lend() {
            survey::lend(deserves);
            self.credit.confirm(filled as usize * HUGE_PAGE, Mark::LATEST);
            (self.is_lending, self.enough) = (true, LEAST_GROWTH);
        } else {
            self.enough = (2 * self.enough).min(MOST_GROWTH);
            let has_shrunk =
                Band::all().any(|it| tallies[it.index()].filled < self.baseline[it.index()].filled);
            if begun > 64 || has_shrunk {
                (self.baseline, self.credit) = (*tallies, Credit::NONE);
            }
        }
        (self.grown, self.grown_small) = (0, 0);
        if filled > 0 {
            self.keep_watching(now);
        }
        if tallies.iter().map(|tally| tally.untouched + tally.begun).sum::<u32>() < WORTH_WATCHING {
            self.until = now;
        }
    }

    /// Ends a loan, which nobody would watch over once the helper has gone.
    pub fn withdraw(&mut self) {
        if core::mem::take(&mut self.is_lending) {
            survey::withdraw();
        }
    }

    fn collapse(&mut self) {
        let pagemap = evidence::open_pagemap(Band::NONE).filter(|_| huge_pages::are_available());
        for _ in 0..LOOKS_PER_TURN {
            match pagemap.as_ref().and_then(|it| survey::collapse_next(it, writers::may_collapse)) {
                Some(Some(band)) => {
                    let filled = &mut self.baseline[band.index()].filled;
                    *filled = filled.saturating_sub(1);
                }
                Some(None) => {}
                None => return self.collapse_since = None,
            }
        }
    }
}
