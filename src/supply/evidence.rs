//! Learns how densely each band's blocks are written, and backs fresh memory accordingly.
//!
//! The arithmetic is in `policy::habit`. Here samples are cut, and the kernel is asked about them. A
//! sample is looked at when its band next asks for a run, or another band finds the heap's credit spent, so
//! this needs no helper.

use super::writers;
use crate::cache::quota;
use crate::pages::region::Region;
use crate::pages::want::{Purpose, Source, Taken, Want};
use crate::pages::{Run, contents};
use crate::policy::backing::{self, Backing, Situation};
use crate::policy::band::Band;
use crate::policy::credit::{Credit, is_dense, spread};
use crate::policy::habit::{Habit, Origin, Sample};
use crate::policy::hunch::Hunch;
use crate::policy::units::{KIB, MIB};
use crate::process::helper_state::HELPER;
use crate::process::placement::Site;
use crate::process::settings::settings;
use crate::process::{budget, fallback, huge_pages};
use crate::report::Fallback;
use crate::sys::lock::Lock;
use crate::sys::memory::Extent;
use crate::sys::pagemap::Pagemap;
use crate::sys::{clock, sync};
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, AtomicUsize};

/// A few of the kernel's pages tell a filled block from one that has a byte here and there.
const WINDOW: usize = 16 * KIB;

/// A block is judged by so many stretches of it, of this length at most.
const PROBES: usize = 16;
const PROBE: usize = 128 * KIB;

/// So few are enough to tell that it has hardly been used.
const FEW_PROBES: usize = 4;

/// So much memory on small pages is worth the helper's survey, in a heap of twice as much.
const WORTH_A_SURVEY: usize = 8 * MIB;

pub(super) struct Evidence {
    habits: [Habit; Band::COUNT],
    /// The bands' debts together have the same limit as each one's.
    heap: Credit,
    windows: usize,
}

pub(super) static EVIDENCE: Lock<Evidence> =
    Lock::new(Evidence { habits: [Habit::UNKNOWN; _], heap: Credit::NONE, windows: 0 });

/// What requests need to know of a band without the lock.
struct Summary {
    flags: AtomicU8,
    credit: AtomicUsize,
    reused: AtomicUsize,
    reuse_sample_at: AtomicUsize,
    /// A [`Hunch`] that the next block to be recycled was barely written. Threads that race lose a step.
    barely_written: AtomicU32,
}

const DENSE: u8 = 1;
const THIN: u8 = 2;
const AWAITS_VERDICT: u8 = 4;
const HAS_ITS_BLOCKS: u8 = 8;

// SAFETY: it is made of atomics.
static SUMMARIES: [Summary; Band::COUNT] = unsafe { core::mem::zeroed() };
static HEAP_CREDIT: AtomicUsize = AtomicUsize::new(0);

/// What this process has added to the heap since its latest trim, and is believed to have written.
static WRITTEN: AtomicUsize = AtomicUsize::new(0);

/// The bytes that have been handed out on small pages since the latest survey began.
static UNSURVEYED: AtomicUsize = AtomicUsize::new(0);

fn has(band: Band, flag: u8) -> bool {
    SUMMARIES[band.index()].flags.load(Relaxed) & flag != 0
}

fn is_learning() -> bool {
    settings().options.prefault.is_none()
}

/// Whether the band's blocks are known to be written in full.
pub fn is_known_dense(band: Band) -> bool {
    has(band, DENSE)
}

pub fn is_known_thin(band: Band) -> bool {
    has(band, THIN)
}

/// How many more bytes of `band` may be bet on.
pub(super) fn credit(band: Band) -> usize {
    match band {
        Band::NONE => 0,
        _ if band == Band::PACKED || !is_learning() => usize::MAX,
        _ => SUMMARIES[band.index()].credit.load(Relaxed).min(HEAP_CREDIT.load(Relaxed)),
    }
}

/// Makes the heap earn its huge pages anew: after a trim, and in a forked child.
pub fn start_small() {
    WRITTEN.store(0, Relaxed);
    UNSURVEYED.store(0, Relaxed);
}

/// How fresh pages for `want` at `site` are to be backed, if the system `has_room`. The kernel may be
/// `likely_to_stray` from the node for the sake of a huge page.
pub(super) fn backing_for(
    want: &Want,
    site: Site,
    has_room: bool,
    likely_to_stray: bool,
) -> Backing {
    let (bytes, settings) = (want.pages.bytes(), settings());
    let situation = Situation {
        bytes,
        credit: if want.is_divided { 0 } else { credit(want.band) },
        written: WRITTEN.load(Relaxed).min(budget::charged()) + bytes,
        forced: settings.options.prefault.filter(|_| want.band != Band::NONE),
        is_packed: want.is_packed(),
        must_place: likely_to_stray || (site.is_placed() && settings.plan.has_choice()),
        has_room,
    };
    let backing = backing::decide(situation, huge_pages::are_available);
    let needs_our_touch = settings.plan.places_by_touch(site)
        && has_room
        && settings.options.prefault != Some(false)
        && !is_known_thin(want.band);
    Backing { prefault: (backing.prefault && !want.is_untouched) || needs_our_touch, ..backing }
}

impl Evidence {
    fn publish(&self, band: Band) {
        let (habit, summary) = (&self.habits[band.index()], &SUMMARIES[band.index()]);
        let flags = [
            (habit.credit.is_open(), DENSE),
            (habit.is_thin, THIN),
            (habit.awaits_verdict(), AWAITS_VERDICT),
            (!habit.wants_blocks(), HAS_ITS_BLOCKS),
        ];
        summary
            .flags
            .store(flags.into_iter().map(|(holds, flag)| u8::from(holds) * flag).sum(), Relaxed);
        summary.credit.store(habit.credit.left(), Relaxed);
        summary.reuse_sample_at.store(habit.reuse_sample_at(), Relaxed);
        HEAP_CREDIT.store(self.heap.left(), Relaxed);
    }
}

/// Looks at the samples that `want` depends on, if it is time for that.
#[inline]
pub(super) fn review(want: &Want) {
    #[cold]
    fn look(band: Band, sample: &Sample, asker: Option<u32>) {
        let parts = sample.parts().iter().map(|part| Extent::between(part.start, part.end));
        let is_written = |pagemap: &Pagemap| match sample.one_suffices {
            true => parts.clone().any(|part| are_dense(pagemap, [part].into_iter())),
            false => are_dense(pagemap, parts.clone()),
        };
        // The thread with the sample may hand two more blocks to each other thread before any is written.
        let patience = 1 + 2 * quota::threads().min(64);
        // What is not even resident deserves no huge pages, and that is far cheaper to ask.
        let is_begun = |pagemap: Pagemap| {
            let mut firsts = parts.clone().filter_map(|part| probes(part, PROBES).next());
            firsts.any(|probe| !is_bare(&pagemap, probe))
        };
        let may_be = sample.is_worth_asking(patience) && Pagemap::rough().is_none_or(is_begun);
        let witness = may_be.then(|| open_pagemap(band)).flatten().filter(is_written);
        let is_dense = witness.is_some();
        if let Some(pagemap) = witness.filter(|_| settings().plan.has_choice()) {
            parts
                .filter(|&part| are_dense(&pagemap, [part].into_iter()))
                .for_each(|part| writers::observe_sample(band, part, sample.is_window));
        }
        let mut evidence = EVIDENCE.lock();
        let verdict = evidence.habits[band.index()].judge(sample, is_dense, asker, patience);
        match verdict {
            Some(true) => evidence.heap.confirm(sample.bytes(), sample.origin.mark),
            // One band's change of habit is likely to be the others' too.
            Some(false) if sample.is_window => evidence.heap.write_off(),
            _ => {}
        }
        evidence.publish(band);
        drop(evidence);
        match (verdict, sample.is_window, sample.parts()) {
            (Some(true), true, [window]) => {
                // SAFETY: a window is cut in a region.
                contents::close_window(
                    unsafe { Region::of(window.start) },
                    Extent::between(window.start, window.end),
                );
                call_for_survey(2 * MIB);
            }
            (Some(true), ..) => _ = WRITTEN.fetch_add(sample.bytes(), Relaxed),
            _ => {}
        }
    }

    let look_if_due = |band: Band, asker| {
        if has(band, AWAITS_VERDICT) {
            let due = EVIDENCE.lock().habits[band.index()].due(want.bytes);
            due.inspect(|sample| look(band, sample, asker));
        }
    };
    look_if_due(want.band, Some(sync::this_thread()));
    // What the heap owes may be for bands that seldom ask.
    if has(want.band, DENSE) && HEAP_CREDIT.load(Relaxed) < want.bytes {
        let others = Band::all().filter(|&band| band != want.band && has(band, DENSE));
        others.for_each(|band| look_if_due(band, None));
    }
}

/// The kernel's account, if it is good enough for blocks of `band`.
pub fn open_pagemap(band: Band) -> Option<Pagemap> {
    let pagemap = Pagemap::open();
    fallback::note(Fallback::NoEvidence, pagemap.is_none());
    pagemap.filter(|pagemap| pagemap.is_exact() || !band.is_zeroed())
}

/// Stretches that are spread over `extent`. They are all of it if it is short.
fn probes(extent: Extent, most: usize) -> impl Iterator<Item = Extent> + Clone {
    let count = extent.len.div_ceil(PROBE).min(most);
    (0..count).map(move |index| {
        let part = Extent::between(
            extent.start + extent.len / count * index,
            extent.start + extent.len / count * (index + 1),
        );
        let len = part.len.min(PROBE);
        Extent::new(part.start + spread(count - 1 - index, part.len - len + 1), len)
    })
}

fn are_dense(pagemap: &Pagemap, extents: impl Iterator<Item = Extent> + Clone) -> bool {
    let mut probes = extents.flat_map(|extent| probes(extent, PROBES));
    let all: usize = probes.clone().map(|probe| probe.len).sum();
    let (mut seen, mut unwritten) = (0, 0);
    probes.all(|probe| {
        seen += probe.len;
        unwritten += probe.len - pagemap.written(probe);
        // Most thin blocks give themselves away at the first look.
        is_dense(all - unwritten, all) && 8 * (seen - unwritten) >= seen
    })
}

/// Whether less than an eighth of `extent` has been written.
fn is_bare(pagemap: &Pagemap, extent: Extent) -> bool {
    let (all, mut written) = (probes(extent, FEW_PROBES).map(|probe| probe.len).sum::<usize>(), 0);
    probes(extent, FEW_PROBES).all(|probe| {
        written += pagemap.written(probe);
        written < all / 8
    })
}

/// It is kept with the band that is not zeroed, since `free` is not told which a block was.
fn hunch(size: usize) -> &'static AtomicU32 {
    &SUMMARIES[Band::of(size, false).index()].barely_written
}

/// Whether so many blocks of `size` in a row have been barely written that one more is taken to be.
fn guess_barely_written(size: usize) -> bool {
    let guess = Hunch::from_bits(hunch(size).load(Relaxed)).after_guess();
    guess.inspect(|left| hunch(size).store(left.bits(), Relaxed)).is_some()
}

/// Whether `extent` [is bare](is_bare), which is of use for a block of `size`. If that is a wrong guess, its
/// pages are faulted in once more.
pub(super) fn is_barely_written(extent: Extent, size: usize) -> bool {
    if guess_barely_written(size) {
        return true;
    }
    let says_so = |pagemap| is_bare(&pagemap, extent);
    let answer = Pagemap::rough().is_some_and(says_so) || Pagemap::open().is_some_and(says_so);
    let before = Hunch::from_bits(hunch(size).load(Relaxed));
    hunch(size).store(before.after_answer(answer).bits(), Relaxed);
    answer
}

/// Enters a run that is about to be handed out in the books, and makes it a sample if one is due.
pub(super) fn note(want: &Want, Taken { run, source, patched }: &Taken) {
    let band = want.band;
    match *source {
        Source::Bet(bytes) | Source::Thin(bytes) if credit(band) > 0 => {
            _ = WRITTEN.fetch_add(bytes, Relaxed)
        }
        _ => {}
    }
    match *source {
        Source::Thin(bytes) => call_for_survey(bytes),
        _ if *patched > 0 => call_for_survey(*patched),
        _ => {}
    }
    if !band.needs_evidence() || !is_learning() {
        return;
    }
    let summary = &SUMMARIES[band.index()];
    match *source {
        Source::Thin(_) if has(band, THIN) && guess_barely_written(want.bytes) => {}
        Source::Thin(bytes) if bytes >= want.bytes && !has(band, HAS_ITS_BLOCKS) => {
            let (mut evidence, start) = (EVIDENCE.lock(), run.extent().start);
            let origin = origin(&evidence.heap);
            evidence.habits[band.index()].offer(start..start + want.bytes, origin);
            evidence.publish(band);
        }
        Source::Bet(bytes) => sample_if(want, run, bytes.min(want.bytes), |habit, heap| {
            habit.credit.owed += bytes;
            heap.owed += bytes;
            habit.credit.wants_proof() || heap.wants_proof()
        }),
        Source::Reused if want.purpose == Purpose::Block && !has(band, THIN) => {
            let reused = summary.reused.fetch_add(want.bytes, Relaxed) + want.bytes;
            if reused >= summary.reuse_sample_at.load(Relaxed) {
                sample_if(want, run, want.bytes, |habit, _| habit.is_reuse_sample_due(reused));
            }
        }
        _ => {}
    }
}

fn origin(heap: &Credit) -> Origin {
    Origin { mark: heap.mark(), thread: sync::this_thread() }
}

/// Cuts a window in the first `bytes` of `run` if the band has no sample, and one `is_due`.
fn sample_if(
    want: &Want,
    run: &Run,
    bytes: usize,
    is_due: impl FnOnce(&mut Habit, &mut Credit) -> bool,
) {
    let (band, len) = (want.band, WINDOW.max(settings().page_size));
    let usable = Extent::new(run.extent().start, bytes).shrunk_to(len);
    let mut guard = EVIDENCE.lock();
    let Evidence { habits, heap, windows } = &mut *guard;
    let habit = &mut habits[band.index()];
    let window = (is_due(habit, heap) && !habit.awaits_verdict() && usable.len > 0).then(|| {
        let window = Extent::new(usable.start + spread(*windows, usable.len / len) * len, len);
        *windows += 1;
        habit.watch(window.start..window.end(), origin(heap));
        window
    });
    guard.publish(band);
    drop(guard);
    // Locked or pooled pages can't be cut, and are resident whatever the program does.
    window.inspect(|&window| contents::cut_window(run, window, want.is_untouched));
}

/// Notes that `bytes` lie on small pages that may deserve huge ones.
pub(super) fn call_for_survey(bytes: usize) {
    static WOKEN_AT: AtomicU64 = AtomicU64::new(0);
    if UNSURVEYED.fetch_add(bytes, Relaxed) + bytes >= WORTH_A_SURVEY && is_survey_wanted() {
        // A helper that has just been woken looks again within milliseconds by itself.
        let now = clock::millis();
        if WOKEN_AT.swap(now / 4, Relaxed) == now / 4 { HELPER.call() } else { HELPER.wake() }
    }
}

pub fn is_survey_wanted() -> bool {
    UNSURVEYED.load(Relaxed) >= WORTH_A_SURVEY
        && budget::charged() >= 2 * WORTH_A_SURVEY
        && settings().options.prefault != Some(false)
        && huge_pages::are_allowed()
}

/// Takes the call for a survey, if there is one.
pub fn take_survey_call() -> bool {
    is_survey_wanted() && UNSURVEYED.swap(0, Relaxed) > 0
}
