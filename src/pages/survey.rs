//! Brings huge pages to memory that was handed out on small ones.
//!
//! A *tract* is such memory of one band, in whole huge pages' worth. What of it is untouched can be
//! lent the advice for huge pages, and what has been filled can be collapsed into them.

use super::arena::Arena;
use super::region::Region;
use super::{address_space, direct, strays};
use crate::policy::band::Band;
use crate::policy::page_map::{HugePage, State, WHOLE, whole_if};
use crate::policy::units::{HUGE_PAGE, PAGES_PER_HUGE_PAGE};
use crate::process::huge_pages;
use crate::sys::call::Errno;
use crate::sys::memory::{self, Advice, Extent};
use crate::sys::pagemap::Pagemap;
use core::ops::Range;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

fn regions() -> impl Iterator<Item = &'static Region> {
    Arena::all().flat_map(Arena::regions)
}

fn is_in_tract(huge: &HugePage) -> bool {
    huge.state == State::Small && huge.resident == WHOLE && huge.free != WHOLE
}

/// The first huge page of a tract from `page` on.
fn next_in_tract(region: &'static Region, page: usize) -> Option<(Range<usize>, Band)> {
    let locked = region.lock();
    let pages = locked.map.stretch(&(page..usize::MAX), 1, |huge| whole_if(is_in_tract(huge)))?;
    let band = locked.map.huge_page(pages.start / PAGES_PER_HUGE_PAGE).band;
    Some((pages, band))
}

/// Visits each huge page's worth of the tracts of bands that need evidence, as they were just now,
/// and says whether a touch decides its node.
pub fn each_huge_page(mut visit: impl FnMut(Band, Extent, bool)) {
    for region in regions() {
        let all = core::iter::successors(next_in_tract(region, 0), |(last, _)| {
            next_in_tract(region, last.end)
        });
        all.filter(|(_, band)| band.needs_evidence()).for_each(|(pages, band)| {
            visit(band, region.extent(&pages), strays::home(region).is_some())
        });
    }
    direct::each(|extent, is_zeroed| {
        for start in (extent.start..extent.end()).step_by(HUGE_PAGE) {
            visit(Band::of(extent.len, is_zeroed), Extent::new(start, HUGE_PAGE), false);
        }
    });
}

/// Advises huge pages for the tracts of the bands that `pick` selects.
pub fn lend(pick: impl Fn(Band) -> bool) {
    for region in regions() {
        // No part of a tract may go back to the kernel between being found and being advised.
        let _purging = region.purge_lock.lock();
        let is_picked = |huge: &HugePage| whole_if(is_in_tract(huge) && pick(huge.band));
        disturbing(region, || {
            region
                .stretches(0..usize::MAX, is_picked)
                .for_each(|it| address_space::advise(region, &it, true));
        });
    }
    direct::advise_each(true, |size, is_zeroed| pick(Band::of(size, is_zeroed)));
}

/// Undoes [`lend`]. What has become a huge page meanwhile stays one.
pub fn withdraw() {
    for region in regions() {
        let is_lent = |huge: &HugePage| {
            whole_if(huge.is_advised && huge.state == State::Small && huge.band != Band::NONE)
        };
        region
            .stretches(0..usize::MAX, is_lent)
            .for_each(|it| address_space::advise(region, &it, false));
    }
    direct::advise_each(false, |_, _| true);
}

/// Looks at the next huge page of the regions' tracts, and collapses it if it is full and on one node.
/// Returns its band if it did, and `None` at the end of a round.
pub fn collapse_next(
    pagemap: &Pagemap,
    is_undivided: fn(Band, Extent) -> bool,
) -> Option<Option<Band>> {
    static REGION: AtomicUsize = AtomicUsize::new(0);
    static PAGE: AtomicUsize = AtomicUsize::new(0);
    while let Some(region) = regions().nth(REGION.load(Relaxed)) {
        // Pages that a purge gave back meanwhile would be filled in again, uncharged.
        let _purging = region.purge_lock.lock();
        if let Some((pages, band)) = next_in_tract(region, PAGE.swap(0, Relaxed)) {
            PAGE.store(pages.end, Relaxed);
            let extent = region.extent(&pages);
            let is_full = || pagemap.written(extent) >= HUGE_PAGE / 16 * 15;
            let is_due =
                is_full() && (strays::home(region).is_none() || is_undivided(band, extent));
            let collapse_if_still_due = || {
                let is_there = !region.lock().any(&pages, |huge| whole_if(!is_in_tract(huge)));
                (is_there && is_full()).then(|| collapse(region, &pages))
            };
            let done = is_due.then(|| disturbing(region, collapse_if_still_due)).flatten();
            return Some(done.map(|()| band));
        }
        REGION.fetch_add(1, Relaxed);
    }
    REGION.store(0, Relaxed);
    None
}

/// Runs `work`, which may get discarded pages filled in, so that [`undisturbed`] notices. The caller holds
/// `purge_lock`. What it has found out before may be stale.
fn disturbing<T>(region: &'static Region, work: impl FnOnce() -> T) -> T {
    let change = |next: fn(usize) -> usize| {
        let _locked = region.lock();
        region.disturbances.store(next(region.disturbances.load(Relaxed)), Relaxed);
    };
    // A fork in a signal handler may have left it odd.
    change(|count| (count + 1) | 1);
    let result = work();
    change(|count| count + 1);
    result
}

/// Runs `empty`, which discards pages that stay in use, and again if the survey may have undone that.
/// Taking `purge_lock` from the start would make all threads that do this queue on it.
pub(super) fn undisturbed<T>(region: &'static Region, empty: impl Fn() -> T) -> T {
    let count = || {
        let _locked = region.lock();
        region.disturbances.load(Relaxed)
    };
    let (before, result) = (count(), empty());
    if before.is_multiple_of(2) && count() == before {
        return result;
    }
    let _purging = region.purge_lock.lock();
    empty()
}

/// The advice stays, so a kernel that can't do it at once gets round to it by itself. Interleaved pages
/// are left to that: `MADV_COLLAPSE` would gather each lot on the first node, and khugepaged takes turns.
fn collapse(region: &'static Region, pages: &Range<usize>) {
    address_space::advise(region, pages, true);
    if region.account.site.node().is_some()
        && memory::advise(region.extent(pages), Advice::Collapse) == Err(Errno(libc::ENOMEM))
    {
        huge_pages::note_outcome(false);
    }
    region.lock().edit(pages, |huge, _| huge.state = State::Huge);
}
