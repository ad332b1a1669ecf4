//! Where a run comes from.
//!
//! In order: resident pages, what other threads hold idle, fresh pages on the node, fresh pages on
//! the nearest node with room, and at a limit whatever can be freed anywhere.

use super::reclaim::{Level, Spared, reclaim};
use super::{evidence, page_cache, stock, writers};
use crate::cache::{life, quota};
use crate::pages::region::Kind;
use crate::pages::want::{Purpose, Source, Taken, Want};
use crate::pages::{Arena, Run, contents};
use crate::policy::backing::Backing;
use crate::policy::units::{CHUNK_MAX, MIB, PAGE, SMALL_MAX};
use crate::process::budget::{self, Shortage};
use crate::process::settings::{self, settings};
use crate::spans::{Shard, Shards};
use core::sync::atomic::Ordering::Relaxed;

/// A heap up to this size makes no bets, and is not worth asking the system about.
const TOO_SMALL_TO_ASK: usize = 2 * MIB;

/// Threads that grow the heap at once spread over one region for each so many that can run. Each region
/// keeps a partly used huge page, and free pages in different ones don't merge.
const THREADS_PER_LANE: usize = 4;
const LANES_MAX: usize = 16;

/// How far a request may go.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Reach {
    /// To this arena, without emptying every cache, since the caller can do without.
    Easy,
    /// To this arena.
    Here,
    /// To the nearest arena whose node has room.
    Nearest,
}

/// Gets a run. The caller holds no lock.
pub fn obtain(arena: &'static Arena, want: &Want, reach: Reach) -> Result<Run, Shortage> {
    budget::draw(want.pages.bytes());
    if budget::is_far_past_limit() {
        reclaim(Level::Short, budget::excess());
    }
    evidence::review(want);
    match settings().plan.has_several_nodes() {
        true => obtain_among_nodes(arena, want, reach),
        false => find(arena, want, reach).map(|taken| hand_out(want, taken)),
    }
}

/// The thread's policy is read only where glibc would take fresh pages, which it would apply to.
#[inline(never)]
fn obtain_among_nodes(arena: &'static Arena, want: &Want, reach: Reach) -> Result<Run, Shortage> {
    let adapted = writers::adapt(arena, want);
    let taken = find(arena, &adapted, reach)?;
    let is_new = matches!(taken.source, Source::Bet(_) | Source::Thin(_)) || want.bytes > CHUNK_MAX;
    if let Some(other) = (is_new && reach == Reach::Nearest).then(life::heed_policy).flatten() {
        match want.purpose {
            Purpose::Block => taken.run.release(),
            _ => taken.run.shelve(false),
        }
        return obtain_among_nodes(other, want, Reach::Here);
    }
    if settings().plan.expected(taken.run.region().account.site).is_some() {
        contents::sift(&taken.run);
    }
    Ok(hand_out(&adapted, taken))
}

#[inline]
fn find(arena: &'static Arena, want: &Want, reach: Reach) -> Result<Taken, Shortage> {
    let taken = match take_resident(arena, want) {
        Some(taken) => taken,
        None if reach == Reach::Easy => grow(arena, want, reach)?,
        None => {
            // Only at a limit does it take what is resident whatever the evidence says.
            let mut is_retry = false;
            insist(want.pages.bytes(), || {
                let resident =
                    core::mem::replace(&mut is_retry, true).then(|| arena.take(want, |_, _| true));
                resident.flatten().map_or_else(|| grow(arena, want, reach), Ok)
            })?
        }
    };
    Ok(taken)
}

/// Takes a run that is resident already, unless the request is likely to leave it unused.
pub fn take(arena: &Arena, want: &Want) -> Option<Taken> {
    arena.take(want, |source, kind| match source {
        Source::Bet(_) | Source::Reused if want.is_untouched => false,
        Source::Bet(bytes) => evidence::credit(want.band) >= bytes,
        Source::Reused => may_reuse(want, kind),
        Source::Reserved | Source::Thin(_) => true,
    })
}

/// Whether `want` is likely to use the pages that others have left in a region of this `kind`.
pub fn may_reuse(want: &Want, kind: Kind) -> bool {
    kind == Kind::Thin || !want.is_packed() || !evidence::is_known_thin(want.band)
}

fn take_resident(arena: &'static Arena, want: &Want) -> Option<Taken> {
    let bytes = want.pages.bytes();
    let spared = || {
        // Were spares taken for every new span, threads would be for ever taking each other's. So for
        // a span they are left alone while they are a small share of the heap.
        let shards = Shards::of(arena)?;
        let some = shards.glance();
        let spare = some.clone().map(|shard| shard.sums().spare).sum::<usize>() * shards.glances();
        let least = if let Purpose::Span(_) = want.purpose { budget::negligible() / 4 } else { 0 };
        (spare > least).then(|| some.for_each(Shard::release_spares))?;
        take(arena, want)
    };
    let after = |level| {
        reclaim(level, bytes);
        take(arena, want)
    };
    let reserved = || arena.reserved_beside()?.take(want, |_, _| true);
    take(arena, want)
        .or_else(reserved)
        .or_else(spared)
        .or_else(|| after(Level::Chunks(arena)))
        .or_else(|| {
            // With most of the request free already, one cached block in the middle of those pages would
            // cost a whole second copy of them.
            let is_nearly_free =
                bytes > CHUNK_MAX && arena.total(|totals| &totals.idle) >= bytes / 2;
            after(if is_nearly_free { Level::Caches } else { Level::Hoards(arena) })
        })
}

/// Clears the run if it is to be zeroed, and enters it in the books.
pub fn hand_out(want: &Want, mut taken: Taken) -> Run {
    if want.is_zeroed {
        // glibc writes zeroes to memory that it has in RAM, but maps a larger block afresh.
        let is_worth_writing = |extent, is_faulted: bool| match want.bytes > CHUNK_MAX {
            true => {
                evidence::is_known_dense(want.band) || settings().options.prefault == Some(true)
            }
            false => is_faulted || !evidence::is_barely_written(extent, want.bytes),
        };
        let has_written = contents::clear(&taken.run, want.band, is_worth_writing);
        if !has_written && matches!(taken.source, Source::Reused | Source::Thin(_)) {
            taken.source = Source::Thin(want.pages.bytes());
        }
    }
    evidence::note(want, &taken);
    if let Source::Bet(bytes @ ..=CHUNK_MAX) = taken.source
        && want.bytes <= CHUNK_MAX
        && want.purpose == Purpose::Block
        && want.is_packed()
        && !want.is_untouched
        && let Some(arena) = Arena::of(taken.run.region())
        && settings().plan.may_stock(arena.site)
    {
        stock::note_demand(arena, bytes);
    }
    taken.run
}

fn grow(home: &'static Arena, want: &Want, reach: Reach) -> Result<Taken, Shortage> {
    let bytes = want.pages.bytes();
    // Mapping would come before the charge that is bound to fail.
    if budget::can_never_hold(bytes) {
        return Err(Shortage::Limit);
    }
    if make_room_on(home, bytes) {
        return grow_in(home, want);
    }
    let spill_to = |arena: &'static Arena| {
        take(arena, want)
            .map(Ok)
            .or_else(|| make_room_on(arena, bytes).then(|| grow_in(arena, want)))
    };
    let may_spill =
        reach == Reach::Nearest && !life::has_own_policy() && !settings().plan.is_first_touch();
    match may_spill.then(|| home.neighbours().find_map(spill_to)).flatten() {
        Some(result) => result.inspect(|_| _ = home.counters.spills.fetch_add(1, Relaxed)),
        // The caller has a plainer request to fall back on, which may spill.
        None if reach == Reach::Easy => Err(Shortage::System),
        // The kernel may yet find room, or reclaim some.
        None => {
            home.counters.spills.fetch_add(settings().plan.has_choice().into(), Relaxed);
            home.grow(want, Backing::THIN)
        }
    }
}

fn grow_in(arena: &'static Arena, want: &Want) -> Result<Taken, Shortage> {
    let bytes = want.pages.bytes();
    let backing = |has_room| {
        let was_short = arena.site.node().is_some_and(page_cache::was_short);
        evidence::backing_for(want, arena.site, has_room, was_short)
    };
    let has_room = make_room_if_needed(bytes, || backing(true) != Backing::THIN);
    page_cache::expect(arena, want);
    let mut backing = backing(has_room);
    let has_none = |node| !page_cache::has_huge_pages(node, bytes.min(backing.huge));
    if backing.huge > 0 && !backing.prefault && arena.site.node().is_some_and(has_none) {
        backing = Backing::THIN;
    }
    let lanes = (quota::busy() / THREADS_PER_LANE).clamp(1, LANES_MAX);
    let mut want = *want;
    want.lanes = if bytes <= CHUNK_MAX { lanes } else { 1 };
    let want = &want;
    // Idle pages in other regions can't become part of this run, so as many of them go. Those of the
    // same kind are spared for the sake of a request like the ones that they have served.
    let kind = Arena::kind_for(want, backing);
    let first = arena.regions().find(|region| region.kind == kind).filter(|_| bytes > CHUNK_MAX);
    let spared = Spared { kind, only: first };
    let elsewhere = arena.regions().filter(|region| !spared.has(region)).map(|region| {
        region.totals.idle.load(Relaxed).saturating_sub(region.totals.stock.load(Relaxed)) * PAGE
    });
    // Large blocks of many sizes leave an eighth idle between them, and soon use it again. Spans fit any gap.
    let share = if bytes > SMALL_MAX { budget::charged() / 8 } else { budget::negligible() };
    if elsewhere.sum::<usize>() > 8 * MIB + share {
        reclaim(Level::Beside(arena, spared), bytes);
    }
    match arena.grow(want, backing) {
        // What does not fit as whole huge pages may fit page by page.
        Err(Shortage::Limit | Shortage::System) if backing != Backing::THIN => {
            arena.grow(want, Backing::THIN)
        }
        result => result,
    }
}

/// Does [`make_room`] where the answer could matter. It can't for a heap that only takes again what it has
/// given back, `bets` on none of it, and has next to nothing to spare.
fn make_room_if_needed(bytes: usize, bets: impl FnOnce() -> bool) -> bool {
    let size = budget::charged() + bytes;
    if size < TOO_SMALL_TO_ASK {
        return true;
    }
    let has_spare = || Arena::idle_everywhere() >= TOO_SMALL_TO_ASK + size / 16;
    if budget::is_new_growth(bytes) || budget::memory_is_low() || has_spare() || bets() {
        return make_room(bytes);
    }
    budget::spend_headroom(bytes);
    true
}

/// Gives back free pages that keep `bytes` from fitting on the arena's node, and says whether the
/// node has room. A large block needs room only for its start: the kernel spills the rest.
pub fn make_room_on(arena: &'static Arena, bytes: usize) -> bool {
    let mut headroom = arena.node_headroom_after(bytes);
    if headroom < 0 {
        headroom += reclaim(Level::Node(arena), headroom.unsigned_abs()) as isize;
    }
    headroom.saturating_add_unsigned(bytes.saturating_sub(CHUNK_MAX)) >= 0
}

/// Gives back free pages if `bytes` more come near the system's limits, and says whether those leave
/// room for a bet.
pub fn make_room(bytes: usize) -> bool {
    let headroom = budget::headroom_after(bytes);
    if headroom.to_keep < 0 {
        reclaim(Level::Short, headroom.to_keep.unsigned_abs());
    }
    headroom.to_prefault >= 0
}

/// Repeats an `attempt` to get `bytes`, emptying every cache and giving back free pages in between,
/// for as long as that can help.
pub fn insist<T>(
    bytes: usize,
    mut attempt: impl FnMut() -> Result<T, Shortage>,
) -> Result<T, Shortage> {
    /// Other threads may take what was freed, so a few rounds are allowed.
    const ROUNDS: usize = 12;
    let mut result = attempt();
    for round in 0..ROUNDS {
        let purging_helps = match result {
            Err(Shortage::Limit) if !budget::can_never_hold(bytes) => true,
            Err(Shortage::System) => settings::addresses_are_scarce(),
            _ => break,
        };
        if round > 0 && !purging_helps {
            break;
        }
        life::empty_own();
        let purged = reclaim(Level::Utmost, [0, bytes].get(round).copied().unwrap_or(usize::MAX));
        result = attempt();
        if purged == 0 && round > 2 {
            break;
        }
    }
    result
}
