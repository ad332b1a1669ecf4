//! Makes decommitted pages resident: claims them under the region's lock, then maps, advises and
//! prefaults them outside it.

use super::address_space::{self, grown};
use super::region::{Kind, Locked, Region};
use super::run::Run;
use super::want::{Purpose, Source, Taken, Want};
use super::{contents, strays};
use crate::policy::backing::Backing;
use crate::policy::band::Band;
use crate::policy::page_map::{Fit, HugePage, State, WHOLE, huge_pages_within, pages_of, whole_if};
use crate::policy::units::{HUGE_PAGE, PAGE, PAGES_PER_HUGE_PAGE};
use crate::process::budget::{self, Shortage};
use crate::process::huge_pages;
use crate::process::settings::settings;
use crate::sys::call::Errno;
use crate::sys::clock;
use crate::sys::memory::{self, Extent};
use crate::sys::pagemap::Pagemap;
use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;

/// So many times may a request find that somebody else has mapped its place.
const ATTEMPTS: u32 = 14;

/// Free pages that have been taken, and whose decommitted ones have been charged for.
pub struct Claim {
    pub run: Run,
    /// The bytes of those.
    pub fresh: usize,
    /// The bytes of those that are resident and have never been written.
    stock: usize,
}

impl Claim {
    /// Takes the lowest pages that fit, as far around them as `extend` says. `None` if there are none.
    pub fn new(
        region: &'static Region,
        want: &Want,
        extend: impl Fn(&Locked, Range<usize>) -> Option<Range<usize>>,
    ) -> Option<Result<Self, Shortage>> {
        loop {
            let mut locked = region.lock();
            if let Some(pages) = want.find(&locked, Fit::Any) {
                let pages = extend(&locked, pages)?;
                let fresh = locked.count(&pages, |huge| !huge.resident) * PAGE;
                let stock = locked.count(&pages, HugePage::stock) * PAGE;
                let take = |()| Self { run: want.take(&mut locked, &pages, 0), fresh, stock };
                return Some(budget::charge(fresh).map(take));
            }
            let known = locked.map.pages().end;
            drop(locked);
            match region.widen(known) {
                Ok(true) => {}
                Ok(false) => return None,
                Err(_) => return Some(Err(Shortage::System)),
            }
        }
    }

    /// Gives the pages back as they were.
    pub fn abandon(self) {
        budget::refund(self.fresh);
        self.run.end_promise();
        self.run.free_with(|_, _| {});
    }

    /// Keeps what was asked for. The rest of a huge page that it has opened becomes stock.
    pub fn finish(mut self, want: &Want, is_prefaulted: bool) -> Run {
        let counters = &self.run.region().account.counters;
        if is_prefaulted {
            let by = match want.purpose {
                Purpose::Stock => &counters.prefaulted_by_helper,
                _ => &counters.prefaulted_by_workers,
            };
            by.fetch_add(self.fresh as u64, Relaxed);
        }
        if !matches!(want.purpose, Purpose::Stock | Purpose::Reserve) {
            budget::note_fresh(self.fresh);
        }
        self.run.split_off(want.pages).into_iter().for_each(|rest| rest.free_with(|_, _| {}));
        self.run.use_sheets(want.sheets());
        self.run
    }
}

/// Takes the lowest run of `region` that fits, and makes it resident. `None` if none fits.
pub fn grow(
    region: &'static Region,
    want: &Want,
    backing: Backing,
) -> Option<Result<Taken, Shortage>> {
    let is_huge = backing.huge > 0;
    // One touch makes a whole huge page resident, so one that the run ends in is charged whole.
    let extend = |locked: &Locked, pages: Range<usize>| {
        let last = locked.map.huge_page((pages.end - 1) / PAGES_PER_HUGE_PAGE);
        let opens =
            is_huge && region.kind == Kind::Dense && last.decommitted() & !last.promised == WHOLE;
        Some(if opens {
            pages.start..pages.end.next_multiple_of(PAGES_PER_HUGE_PAGE)
        } else {
            pages
        })
    };
    for attempt in 0..ATTEMPTS {
        let claim = match Claim::new(region, want, extend)? {
            Ok(claim) => claim,
            Err(shortage) => return Some(Err(shortage)),
        };
        let pages = claim.run.range();
        let Err(errno) = address_space::ensure_mapped(region, &pages, is_huge) else {
            return Some(Ok(prepare(claim, want, backing)));
        };
        claim.abandon();
        if errno != Errno(libc::EEXIST) || region.is_spoilt.load(Relaxed) {
            break;
        }
        bar(region, pages.start..pages.end + (PAGES_PER_HUGE_PAGE << attempt));
    }
    Some(Err(Shortage::System))
}

/// Leaves out for good those of `pages` that are not mapped, since somebody else has some of them.
pub fn bar(region: &'static Region, pages: Range<usize>) {
    let mut locked = region.lock();
    let known = grown(&pages, 2).start..grown(&pages, 2).end.min(locked.map.pages().end);
    locked.edit(&known, |huge, mask| huge.free &= !mask | huge.mapped);
}

/// A huge page that is partly resident has small pages, and keeps them until it is collapsed.
fn prepare(mut claim: Claim, want: &Want, backing: Backing) -> Taken {
    if want.is_untouched {
        (claim.fresh, claim.stock) = (claim.fresh + contents::wipe(&claim.run), 0);
    }
    let (region, pages) = (claim.run.region(), claim.run.range());
    let head = pages.start..pages.end.min(pages.start.saturating_add(backing.huge / PAGE));
    let mut huge_bytes = 0;
    let mut to_check = None;
    for part in
        region.stretches(pages_of(&huge_pages_within(&head)), |it| whole_if(it.resident == 0))
    {
        address_space::advise(region, &part, true);
        let is_vacant =
            region.lock().map.huge_page(part.start / PAGES_PER_HUGE_PAGE).state == State::Vacant;
        to_check = to_check.or(is_vacant.then(|| region.extent(&part).start));
        huge_bytes += part.len() * PAGE;
        make_resident(region, &part, State::Huge, want.band);
    }
    for part in region.stretches(pages, |huge| !huge.resident) {
        address_space::advise(region, &part, false);
        make_resident(region, &part, State::Small, want.band);
    }
    if let Some(start) = to_check.filter(|_| huge_pages::is_check_due(huge_bytes)) {
        // SAFETY: the huge page is part of the claim, and is fresh.
        unsafe { check(region, Extent::new(start, HUGE_PAGE), want) };
    }
    // Pages that count as resident may never have been touched, and `reserve` must be sure.
    if backing.prefault && (claim.fresh > 0 || want.purpose == Purpose::Reserve) {
        contents::prefault(&claim.run, huge_bytes > 0);
    }
    let bet = if backing.prefault { claim.fresh } else { huge_bytes };
    let source = match (claim.fresh, bet) {
        (0, _) => Source::Reused,
        (fresh, 0) => Source::Thin(fresh),
        (_, bet) => Source::Bet((bet + claim.stock).min(want.pages.bytes())),
    };
    let patched = if backing.huge > 0 { claim.fresh.saturating_sub(huge_bytes) } else { 0 };
    Taken { run: claim.finish(want, backing.prefault), source, patched }
}

fn make_resident(region: &'static Region, pages: &Range<usize>, state: State, band: Band) {
    let now = clock::millis();
    region.lock().edit(pages, |huge, mask| {
        huge.band = if huge.resident == 0 || huge.band == band { band } else { Band::NONE };
        huge.resident |= mask;
        huge.unchecked |= mask;
        (huge.state, huge.freed_at) = (state, now);
    });
}

/// Finds out whether a touch of `extent` brings a huge page, and on the right node.
///
/// # Safety
/// It is the caller's, and holds nothing.
unsafe fn check(region: &Region, extent: Extent, want: &Want) {
    // SAFETY: as the caller promises.
    unsafe { memory::touch(extent, HUGE_PAGE) };
    let is_astray = strays::home(region).is_some() && strays::is_astray(region, extent);
    if let Some(pagemap) = Pagemap::open() {
        let is_huge = pagemap.written(Extent::new(extent.end() - PAGE, PAGE)) > 0;
        huge_pages::note_outcome(is_huge && !is_astray);
    }
    if is_astray || want.is_untouched || settings().plan.places_by_touch(region.account.site) {
        // SAFETY: as above.
        _ = unsafe { memory::discard(extent) };
    }
}
