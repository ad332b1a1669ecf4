//! What is done to pages while they stay in use: prefaulting, clearing, hollowing out, sampling and shedding.

use super::region::Region;
use super::run::Run;
use super::{address_space, mapping, purge, strays, survey};
use crate::policy::band::Band;
use crate::policy::page_map::{State, huge_pages_within, pages_of};
use crate::policy::units::HUGE_PAGE;
use crate::process::settings::settings;
use crate::process::{budget, fallback};
use crate::report::Fallback;
use crate::sys::memory::{self, Extent};

/// Faults in a run in which nothing has been put yet, at its arena's site.
pub fn prefault(run: &Run, is_huge: bool) {
    let (region, extent, plan) = (run.region(), run.extent(), &settings().plan);
    plan.fault_in(extent, region.account.site, |part| {
        // SAFETY: the pages are this run's, and hold nothing of value.
        let can_populate = unsafe { mapping::prefault(part, is_huge.then_some(HUGE_PAGE)) };
        fallback::note(Fallback::NoPopulate, !can_populate);
    });
    if !plan.has_choice() {
        return;
    }
    if is_huge {
        plan.fetch_strays(extent, region.account.site);
    }
    if !strays::is_astray(region, extent) {
        strays::approve(region, &run.range());
    }
}

/// Whether a run that has just come from its arena reads as zeroes, since none of it has been used. A use
/// is recorded only when the run goes back there, so this says nothing of one from a thread's slots.
pub fn is_zero(run: &Run) -> bool {
    !run.region().lock().any(&run.range(), |huge| huge.dirty)
}

/// Whether all of the run was resident, and had been used, before its present use.
pub fn has_been_used(run: &Run) -> bool {
    !run.region().lock().any(&run.range(), |huge| !huge.dirty)
}

/// Makes a new run read as zeroes. Only what has been used before needs anything done. It is written
/// to if that `is_worth_writing`, which is also told whether it is known to be in RAM. Otherwise it
/// is discarded, and becomes `band`'s. Says whether anything was written to.
pub fn clear(run: &Run, band: Band, is_worth_writing: impl Fn(Extent, bool) -> bool) -> bool {
    let (region, mut has_written) = (run.region(), false);
    for dirty in region.stretches(run.range(), |huge| huge.dirty) {
        let (extent, is_faulted) =
            (region.extent(&dirty), !region.lock().any(&dirty, |it| !it.faulted));
        // SAFETY: the pages are part of this run, in which nothing has been put yet.
        unsafe {
            let gone = match is_worth_writing(extent, is_faulted) {
                true => None,
                false => hollow(region, extent),
            };
            let Some(gone) = gone else {
                zero(extent);
                region.lock().edit(&dirty, |huge, mask| huge.faulted |= mask);
                has_written = true;
                continue;
            };
            budget::note_fresh(gone.len);
            zero(Extent::between(extent.start, gone.start));
            zero(Extent::between(gone.end(), extent.end()));
        }
        region.lock().edit(&pages_of(&huge_pages_within(&dirty)), |huge, _| huge.band = band);
    }
    has_written
}

/// # Safety
/// `extent` is the caller's to write.
unsafe fn zero(extent: Extent) {
    // SAFETY: as the caller promises.
    unsafe { memory::pointer::<u8>(extent.start).write_bytes(0, extent.len) }
}

/// Gives the kernel's pages within `extent` back, and returns them. They stay charged, and come back
/// as small pages when they are touched.
///
/// # Safety
/// `extent` is in use in `region`, is the caller's, and holds nothing of value.
pub unsafe fn hollow(region: &'static Region, extent: Extent) -> Option<Extent> {
    let extent = Some(extent.shrunk_to(settings().page_size))
        .filter(|it| it.len > 0 && !region.is_pooled())?;
    let pages = Region::pages_over(extent);
    survey::undisturbed(region, || {
        purge::split_ends(region, extent);
        address_space::advise(region, &pages, false);
        // SAFETY: as the caller promises.
        unsafe { memory::discard(extent) }.ok()?;
        region.lock().edit(&pages, |huge, mask| {
            (huge.state, huge.faulted) = (State::Small, huge.faulted & !mask);
            huge.unchecked |= mask;
        });
        Some(extent)
    })
}

/// Puts small, untouched pages at `window` in a new run, whatever backs the rest, if that can be done.
/// A huge page stays resident around the window, so this costs only the window's faults. In a run that
/// `is_untouched` and must stay so, all of that huge page becomes small ones.
pub fn cut_window(run: &Run, window: Extent, is_untouched: bool) {
    let (region, own) = (run.region(), run.extent());
    if region.is_pooled() || window.start < own.start || window.end() > own.end() {
        return;
    }
    if !is_untouched {
        // SAFETY: the window is part of the run, in which nothing has been put yet but zeroes.
        unsafe { memory::touch(window, HUGE_PAGE) };
    }
    let pages = Region::pages_over(window);
    survey::undisturbed(region, || {
        // Otherwise khugepaged may fill the window in, and it would pass for written.
        address_space::advise(region, &pages, false);
        // SAFETY: as above.
        if unsafe { memory::discard(window) }.is_ok() {
            region.lock().edit(&pages, |huge, _| huge.state = State::Witness);
        }
    });
}

/// Gives back those pages of a new run that an earlier use has left on another node.
pub fn sift(run: &Run) {
    let region = run.region();
    for pages in region.stretches(run.range(), |huge| huge.dirty & huge.unchecked) {
        match strays::is_astray(region, region.extent(&pages)) {
            // SAFETY: the pages are part of this run, in which nothing has been put yet.
            true => _ = unsafe { hollow(region, region.extent(&pages)) },
            false => strays::approve(region, &pages),
        }
    }
}

/// Makes the resident pages of a run that has just been claimed as if they had never been, and returns
/// their bytes. They stay charged.
pub(super) fn wipe(run: &Run) -> usize {
    let (region, mut wiped) = (run.region(), 0);
    for pages in region.stretches(run.range(), |huge| huge.resident) {
        // SAFETY: the pages are part of this run, in which nothing has been put yet.
        if let Some(gone) = unsafe { hollow(region, region.extent(&pages)) } {
            region.lock().edit(&Region::pages_over(gone), |huge, mask| {
                huge.resident &= !mask;
                huge.dirty &= !mask;
            });
            wiped += gone.len;
        }
    }
    wiped
}

/// Lets the huge page around a window be made whole again.
pub fn close_window(region: &'static Region, window: Extent) {
    region.lock().edit(&Region::pages_over(window), |huge, _| {
        if huge.state == State::Witness {
            (huge.state, huge.band) = (State::Small, Band::NONE);
        }
    });
}

/// Takes off all that the program can have set on a run, as unmapping it would.
pub fn shed(run: &Run) {
    let (region, extent) = (run.region(), run.extent().shrunk_to(settings().page_size));
    // SAFETY: the pages are this run's.
    unsafe { memory::reset(extent) };
    if !region.is_pooled() {
        settings().plan.replace_policy(extent, region.account.site);
        address_space::repeat_advice(region, &run.range());
    }
}
