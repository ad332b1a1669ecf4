//! Learns which node writes the large blocks of each size, on a machine with several.
//!
//! A block lands where it is first touched. Reuse, stock and prefaulting would all decide that for the
//! program, and a huge page would for the threads that share it. So a size gets none of them until
//! the kernel has shown, a few times in a row, that they make no difference. It is asked when a sample
//! is judged, and when a block that was handed out untouched is freed: never in a steady state.
//!
//! A slot takes a chunk without asking. So a thread that is given an untouched one closes its slots,
//! and has *doubts* until it has freed some in a row that need no asking.

use crate::cache::Cache;
use crate::pages::region::Region;
use crate::pages::strays::{self, Need};
use crate::pages::want::{Purpose, Want};
use crate::pages::{Arena, Run};
use crate::policy::band::Band;
use crate::policy::units::{CHUNK_MAX, HUGE_PAGE, MIB};
use crate::policy::writers::{Found, Record, has_long_parts};
use crate::process::settings::settings;
use crate::sys::memory::Extent;
use crate::sys::topology::Node;
use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

const DOUBTS: u16 = 16;

/// Nothing is learnt of smaller blocks: they live in the CPUs' caches, and are not worth sharing out.
const SMALLEST: usize = HUGE_PAGE;

/// One thread that has written so much by itself is not sharing a block in short parts.
const LONG_RUN: usize = 32 * MIB;

/// By the band of blocks that are not zeroed, since `free` is not told which were. Threads that race
/// lose an observation.
static RECORDS: [AtomicU32; Band::COUNT] = [const { AtomicU32::new(0) }; _];

fn cell(size: usize) -> &'static AtomicU32 {
    &RECORDS[Band::of(size, false).index()]
}

fn record(size: usize) -> Record {
    Record::from_bits(cell(size).load(Relaxed))
}

fn update(size: usize, change: impl FnOnce(Record) -> Record) {
    cell(size).store(change(record(size)).bits(), Relaxed);
}

/// Whether a block of `size` may be made of pages that are resident on the arena's node.
fn may_be_resident(arena: &Arena, size: Option<usize>) -> bool {
    let is_asked_for = settings().options.prefault == Some(true) || arena.has_reserve.load(Relaxed);
    !settings().plan.is_first_touch()
        && (is_asked_for || size.is_none_or(|size| record(size).is_own(size)))
}

/// Follows a trim, which has given them back.
pub fn forget_reserves() {
    Arena::all().for_each(|arena| arena.has_reserve.store(false, Relaxed));
}

/// Whether huge pages would misplace little of a block of `size`.
fn may_be_huge(size: usize) -> bool {
    record(size).is_undivided()
        || has_long_parts(size, settings().cpus.max(settings().plan.allowed().len()))
}

/// `want`, with what is known of who will write it.
pub(super) fn adapt(arena: &Arena, want: &Want) -> Want {
    let mut want = *want;
    if want.purpose == Purpose::Block && settings().plan.expected(arena.site).is_some() {
        // What grows is written by the thread that grows it.
        let size = (want.band != Band::GROWTH && want.bytes >= SMALLEST).then_some(want.bytes);
        want.is_untouched = !may_be_resident(arena, size);
        want.is_divided = settings().options.prefault.is_none() && !size.is_none_or(may_be_huge);
    }
    want
}

/// Asks where an unchecked `part` of a block of `size` lies, and learns from that.
fn observe(region: &'static Region, part: Extent, size: usize) -> Option<Found> {
    let (home, pages) = (strays::home(region)?, Region::pages_over(part));
    if !strays::is_unchecked(region, &pages) {
        return None;
    }
    let found = match strays::nodes_of(part, Need::Great) {
        Some(nodes) if nodes.len() > 1 => Found::Spread,
        Some(nodes) if nodes.first().is_some_and(|node| node != home.0) => Found::Elsewhere,
        Some(_) => Found::AtHome,
        None => record(size).guess(size),
    };
    if found == Found::AtHome {
        strays::approve(region, &pages);
    }
    update(size, |record| record.after(found));
    Some(found)
}

/// Learns from a sample that has been written: a whole block, or a window in one of `band`.
pub(super) fn observe_sample(band: Band, sample: Extent, is_window: bool) {
    // SAFETY: a sample lies in a region.
    let region = unsafe { Region::of(sample.start) };
    let is_away = |home: Node| Some(strays::nodes_of(sample, Need::Great)?.first()? != home.0);
    match band.largest().filter(|&size| size >= SMALLEST) {
        Some(size) if !is_window => _ = observe(region, sample, size),
        // A window can end a habit, but is too small to show one.
        Some(size)
            if record(size).is_own(size)
                && strays::home(region).and_then(is_away) == Some(true) =>
        {
            update(size, |record| record.after(Found::Spread));
        }
        _ => {}
    }
}

/// Whether a `run` that is being freed, all or the end of a block of `size`, has to go back to the
/// kernel. A chunk that is freed for the first time loses any policy that the program has given it.
#[inline]
pub(super) fn must_go(run: &Run, size: usize) -> bool {
    #[inline(never)]
    fn ask(region: &'static Region, extent: Extent, size: usize) -> bool {
        let found = observe(region, extent, size);
        if size > CHUNK_MAX {
            let is_kept = |arena| {
                strays::home(region).is_none()
                    || region.is_pooled()
                    || may_be_resident(arena, Some(size))
            };
            return found.is_some_and(|found| found != Found::AtHome)
                || !Arena::of(region).is_some_and(is_kept)
                || strays::is_astray(region, extent);
        }
        if found.is_some() && !region.is_pooled() {
            let whole = extent.shrunk_to(settings().page_size);
            settings().plan.replace_policy(whole, region.account.site);
        }
        found.is_some_and(|found| found != Found::AtHome)
    }

    settings().plan.has_choice() && ask(run.region(), run.extent(), size)
}

/// Notes that the thread of `cache` is given `chunk`.
#[inline]
pub(super) fn note_chunk(cache: &Cache, chunk: &Run) {
    if strays::home(chunk.region()).is_some()
        && strays::is_unchecked(chunk.region(), &chunk.range())
    {
        cache.wishes.doubts.store(DOUBTS, Relaxed);
        cache.slots.close();
    }
}

/// Whether the thread of `cache` may keep `chunk`, which it frees, and so open its slots to others.
#[inline]
pub(super) fn may_park(cache: &Cache, chunk: &Run) -> bool {
    let region = chunk.region();
    strays::home(region).is_none()
        || (!settings().plan.is_first_touch() && !strays::is_unchecked(region, &chunk.range()) && {
            let doubts = cache.wishes.doubts.load(Relaxed);
            cache.wishes.doubts.store(doubts.saturating_sub(1), Relaxed);
            doubts == 0
        })
}

/// Whether the untouched blocks of `band` may be lent huge pages, now that so many bytes of them are
/// `filled`. Those that a touch could have put on any node lie in `touched`.
pub fn may_lend(band: Band, filled: usize, touched: Extent) -> bool {
    let is_on_one_node = || strays::nodes_of(touched, Need::Slight).is_none_or(|it| it.len() <= 1);
    band.largest().filter(|&size| size >= SMALLEST && touched.len > 0).is_none_or(|size| {
        may_be_huge(size / 2 + 1) || (filled >= size.min(LONG_RUN) && is_on_one_node())
    })
}

/// Whether the filled huge page at `extent`, which a touch could have put on any node, lies on one.
pub fn may_collapse(band: Band, extent: Extent) -> bool {
    let guess = || band.largest().is_none_or(|size| record(size).guess(size) != Found::Spread);
    strays::nodes_of(extent, Need::Slight).map_or_else(guess, |nodes| nodes.len() <= 1)
}
