//! Where pages come from when an arena has no resident ones that fit.
//!
//! In order: what other threads hold idle, fresh pages on the node, fresh pages on the nearest
//! node with room, and at a limit whatever can be freed anywhere.

use crate::node::arena::{Purpose, Want};
use crate::node::budget::{self, Shortage};
use crate::node::giant::Giant;
use crate::node::grow::Manner;
use crate::node::purge::{self, Scope};
use crate::node::settings::{self, settings};
use crate::node::{Arena, Run};
use crate::policy::units::{CHUNK_MAX, FRAME, GIB, Pages};
use crate::sys::clock;
use crate::thread::cache::Cache;
use crate::thread::sweep;
use core::alloc::Layout;
use core::sync::atomic::Ordering::Relaxed;

/// A reserve is made of runs no longer than this, which any new region has room for.
const RESERVE_PIECE: usize = 8 * GIB;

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
pub fn obtain(arena: &'static Arena, want: Want, reach: Reach) -> Result<Run, Shortage> {
    // Were spares taken for every new span, threads would be for ever taking each other's. So for a
    // span they are left alone while they are a small share of the heap.
    let needs_spares =
        || !matches!(want.purpose, Purpose::Span(_)) || arena.spare_bytes() > budget::negligible();
    let spared = || (needs_spares() && arena.release_spares()).then(|| arena.take(want)).flatten();
    let resident = arena.take(want).or_else(spared).or_else(|| arena.take_from_nursery(want));
    let swept =
        || sweep::before_growth(arena, want.pages.bytes()).then(|| arena.take(want)).flatten();
    match resident.or_else(swept) {
        Some(run) => Ok(run),
        None if reach == Reach::Easy => grow(arena, want, reach),
        None => insist(want.pages.bytes(), || {
            arena.take(want).map_or_else(|| grow(arena, want, reach), Ok)
        }),
    }
}

fn grow(home: &'static Arena, want: Want, reach: Reach) -> Result<Run, Shortage> {
    let bytes = want.pages.bytes();
    // Mapping would come before the charge that is bound to fail.
    if settings().options.limit.is_some_and(|limit| bytes > limit) {
        return Err(Shortage::Limit);
    }
    if make_room_on(home, bytes) {
        return grow_in(home, want);
    }
    let spilled =
        (reach == Reach::Nearest).then(|| home.neighbours()).into_iter().flatten().find_map(
            |arena| {
                let fresh = || make_room_on(arena, bytes).then(|| grow_in(arena, want));
                arena.take(want).map(Ok).or_else(fresh)
            },
        );
    match spilled {
        Some(result) => result.inspect(|_| _ = home.counters.spills.fetch_add(1, Relaxed)),
        // The caller has a plainer request to fall back on, which may spill.
        None if reach == Reach::Easy && matches!(want.purpose, Purpose::Block(_)) => {
            Err(Shortage::System)
        }
        // The kernel may yet find room, or reclaim some.
        None => home.grow(want, Manner::SPARING),
    }
}

fn grow_in(arena: &'static Arena, want: Want) -> Result<Run, Shortage> {
    let mut manner = manner_for(want.pages.bytes(), want.is_dense());
    if manner.huge && manner.prefault && matches!(want.purpose, Purpose::Block(_)) {
        manner.prefault = !joins_rush(arena);
    }
    match arena.grow(want, manner) {
        // What does not fit as whole huge pages may fit page by page.
        Err(Shortage::Limit) if manner.huge && want.pages.bytes() <= budget::remaining() => {
            arena.grow(want, Manner::SPARING)
        }
        result => result,
    }
}

/// Counts this thread towards a rush, and says whether that spares it the prefaulting.
fn joins_rush(arena: &Arena) -> bool {
    let now = clock::millis();
    arena.desk.rush.join(Cache::current().owner.load(Relaxed), arena.cpus(), now);
    // Only prefaulting sees to it that huge pages are on their node. And what is not prefaulted
    // escapes the readings of slack, so it must stay small beside that: a quarter of it.
    arena.desk.rush.is_on(now)
        && !settings().plan.has_choice()
        && budget::slack_after(0).to_prefault / 4 > budget::charged() as isize
}

/// Gives back free pages that keep `bytes` from fitting on the arena's node, and says whether the
/// node has room. A large block needs room only for its start: the kernel spills the rest.
fn make_room_on(arena: &'static Arena, bytes: usize) -> bool {
    let mut slack = arena.node_slack_after(bytes);
    if slack < 0 {
        slack += arena.purge(Scope::All, slack.unsigned_abs()) as isize;
    }
    slack.saturating_add_unsigned(bytes.saturating_sub(CHUNK_MAX)) >= 0
}

/// How to treat `bytes` of fresh pages. Near a limit, this first gives back free ones.
fn manner_for(bytes: usize, dense: bool) -> Manner {
    let slack = budget::slack_after(bytes);
    if slack.to_keep < 0 {
        purge::anywhere(slack.to_keep.unsigned_abs());
    }
    if slack.to_prefault < 0 { Manner::SPARING } else { Manner::usual(dense) }
}

/// Maps a block that no region could hold. The caller sees to the charge for `owed` of its bytes.
pub fn giant(arena: &'static Arena, layout: Layout, owed: usize) -> Result<usize, Shortage> {
    // Mapping comes first, so that a request that is bound to fail does not cost the free pages.
    let address = insist(layout.size() - owed, || Giant::map(arena, layout, owed))?;
    make_room_on(arena, layout.size());
    Giant::at(address).inspect(|giant| giant.advise(manner_for(layout.size(), false)));
    Ok(address)
}

/// Repeats an `attempt` to get `bytes`, emptying every cache and giving back free pages in between,
/// for as long as that can help.
pub fn insist<T>(
    bytes: usize,
    mut attempt: impl FnMut() -> Result<T, Shortage>,
) -> Result<T, Shortage> {
    /// Other threads may take what was freed, so a few rounds are allowed.
    const ROUNDS: usize = 8;
    let mut result = attempt();
    for round in 0..ROUNDS {
        let purging_helps = match result {
            Err(Shortage::Limit)
                if settings().options.limit.is_some_and(|limit| bytes <= limit) =>
            {
                true
            }
            Err(Shortage::System) => settings::addresses_are_scarce(),
            _ => break,
        };
        sweep::everything();
        result = attempt();
        if result.is_ok() || !purging_helps {
            break;
        }
        let purged = purge::anywhere(if round == 0 { bytes } else { usize::MAX });
        if matches!(result, Err(Shortage::System)) {
            Arena::all().for_each(Arena::unmap_cold);
        }
        result = attempt();
        if purged == 0 && round > 0 {
            break;
        }
    }
    result
}

/// Makes sure that `arena` has `bytes` of resident free pages, which decay will leave alone.
pub fn reserve(arena: &'static Arena, bytes: usize) -> Result<(), Shortage> {
    if settings().options.limit.is_some_and(|limit| bytes > limit) {
        return Err(Shortage::Limit);
    }
    // Prefaulting past a limit would end in the OOM killer rather than in an error.
    if !make_way_for_reserve(arena, bytes) {
        return Err(Shortage::System);
    }
    reserve_in_pieces(arena, bytes)
}

/// Gives back the free pages that keep a reserve from fitting under the system's limits, and says
/// whether it fits. Pages that lie scattered are no part of it. Other nodes keep their reserves.
fn make_way_for_reserve(arena: &'static Arena, bytes: usize) -> bool {
    let slack = || usize::try_from(budget::read_slack().to_keep).unwrap_or(0);
    let fits = || arena.longest_idle().bytes() >= bytes || slack() >= bytes;
    if fits() {
        return true;
    }
    sweep::everything();
    for other in Arena::all().filter(|other| !core::ptr::eq(*other, arena)) {
        other.purge(Scope::UNRESERVED, usize::MAX);
    }
    if fits() {
        return true;
    }
    let can_fit = slack() + arena.total(|totals| &totals.idle) >= bytes;
    if can_fit {
        arena.purge(Scope::All, usize::MAX);
    }
    can_fit
}

fn reserve_in_pieces(arena: &'static Arena, bytes: usize) -> Result<(), Shortage> {
    if bytes == 0 {
        return Ok(());
    }
    let piece = bytes.min(RESERVE_PIECE);
    let manner = Manner { huge: settings::wants_huge_pages(), prefault: true };
    let take =
        |bytes: usize| arena.grow(Want::new(Pages::holding(bytes), Purpose::Reserve), manner);
    // The extra frame is for the small blocks that the program allocates between its large ones.
    let extra = if piece == bytes { FRAME } else { 0 };
    let at_hand = Some(arena.longest_idle().bytes()).filter(|&longest| longest >= piece);
    let ample = at_hand.unwrap_or(usize::MAX).min(piece + extra);
    let run = take(ample).or_else(|_| insist(piece, || take(piece)))?;
    // This piece is held meanwhile, or the next would be the same pages.
    let rest = reserve_in_pieces(arena, bytes - piece);
    run.shelve(if rest.is_ok() { Purpose::Reserve } else { Purpose::Stock });
    rest
}
