//! The one way in which memory is taken back: from caches to arenas, and from there to the kernel.

use super::stock;
use crate::cache::bin::Bin;
use crate::cache::registry::AT_A_GLANCE;
use crate::cache::{Cache, quota, registry, slots, sweep};
use crate::pages::Arena;
use crate::pages::purge::{self, Scope};
use crate::pages::region::{Kind, Region};
use crate::policy::class::Class;
use crate::policy::units::{HUGE_PAGE, KIB};
use crate::process::budget;
use crate::process::settings::{self, settings};
use crate::spans::{Shard, Shards, home};
use crate::sys::{clock, sync};
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// How hard to try, from the mildest on.
#[derive(Clone, Copy)]
pub enum Level {
    /// The chunks that some threads of this arena hold. Nothing goes to the kernel.
    Chunks(&'static Arena),
    /// What some threads hold idle in bins, before the arena grows by the bytes. The same goes.
    Hoards(&'static Arena),
    /// What any thread holds. Nothing goes to the kernel.
    Caches,
    /// The arena's idle pages outside some regions, other than a reserve.
    Beside(&'static Arena, Spared),
    /// All the free pages on a node that is full.
    Node(&'static Arena),
    /// What has been idle for the decay time.
    Expired,
    /// All that decay would take sooner or later.
    Unreserved,
    /// Free pages of any kind, and idle caches if those are not enough.
    Short,
    /// All that is free, but for the caches of threads that are busy with them.
    All,
    /// The same, waiting for those threads, and unmapping too where addresses are scarce.
    Utmost,
}

/// The regions of a kind, or only one of them.
#[derive(Clone, Copy)]
pub struct Spared {
    pub kind: Kind,
    pub only: Option<&'static Region>,
}

impl Spared {
    pub fn has(self, region: &Region) -> bool {
        region.kind == self.kind && self.only.is_none_or(|only| core::ptr::eq(only, region))
    }
}

/// Gives back about `bytes` of free memory, or as much as `level` allows, and returns how much it did.
/// The caller holds no lock. It may be the helper, so it does not count as the owner of any cache.
pub fn reclaim(level: Level, bytes: usize) -> usize {
    if Arena::all().next().is_none() {
        return 0;
    }
    match level {
        Level::Chunks(arena) => {
            if slots::any_are_in_use() {
                let is_ours =
                    |cache: &&Cache| cache.arena().is_some_and(|it| core::ptr::eq(it, arena));
                let likely = registry::takers().chain(registry::some(AT_A_GLANCE));
                likely.filter(is_ours).for_each(Cache::release_chunks);
            }
            0
        }
        Level::Hoards(arena) => {
            gather_hoards(arena, bytes);
            0
        }
        Level::Caches => {
            gather(false, |_| true);
            0
        }
        Level::Beside(arena, spared) => {
            arena.purge(Scope::UNRESERVED, bytes, |region| !spared.has(region))
        }
        Level::Node(arena) => arena.purge(Scope::All, bytes, |_| true),
        Level::Expired => {
            gather(false, Bin::was_idle);
            let cutoff = settings().decay().cutoff(clock::millis());
            cutoff.map_or(0, |cutoff| {
                purge(Scope::IdleSince(cutoff), bytes) + hollow_loose_spans(cutoff)
            })
        }
        Level::Unreserved => {
            stock::cancel();
            gather(false, |_| true);
            purge(Scope::UNRESERVED, bytes) + hollow_loose_spans(clock::millis())
        }
        Level::Short => match purge(Scope::All, bytes) {
            purged if purged >= bytes => purged,
            purged => {
                gather(false, Bin::was_idle);
                purged + purge(Scope::All, bytes - purged) + hollow_loose_spans(clock::millis())
            }
        },
        Level::All => {
            stock::cancel();
            // A thread on its way to sleep may use a bin once more, which cancels the sweep of that.
            sweep::bins(registry::caches(), false, |_, _, _| true);
            gather(false, |_| true);
            let purged = purge(Scope::All, bytes);
            let loose =
                Shards::everywhere().filter(|shard| purged < bytes && shard.sums().loose > 0);
            purged + loose.map(|shard| shard.hollow_spans(None)).sum::<usize>()
        }
        Level::Utmost => {
            stock::cancel();
            gather(true, |_| true);
            let purged = purge(Scope::All, bytes);
            if bytes > 0 && settings::addresses_are_scarce() {
                Arena::all()
                    .flat_map(Arena::regions)
                    .for_each(|it| purge::unmap_decommitted(it, 1, true));
            }
            purged
        }
    }
}

/// Moves to the arenas every chunk, the bins that `pick` selects, and what the shards hold in hand.
fn gather(waits: bool, pick: fn(&Bin) -> bool) {
    sweep::close_slots();
    sweep::bins(registry::caches(), waits, |_, bin, _| pick(bin));
    Shards::everywhere().for_each(|shard| home::clear_remote(shard, waits));
    Shards::everywhere().for_each(Shard::release_spares);
}

fn gather_hoards(arena: &'static Arena, growth: usize) {
    /// Bytes of growth since bins were last looked at.
    static GROWN: AtomicUsize = AtomicUsize::new(0);
    /// This is done seldom, and passes over most caches after one look.
    const CACHES: usize = 8 * AT_A_GLANCE;

    // Each bin is looked at once while the heap grows by a share of its size. A span counts as a
    // quarter of the huge page that it may well make resident.
    let glances = registry::count().div_ceil(CACHES).max(1);
    if quota::granted() >= HUGE_PAGE
        && GROWN.fetch_add(growth.max(HUGE_PAGE / 4), Relaxed) >= budget::negligible() / glances
    {
        GROWN.store(0, Relaxed);
        // A bin with less is not worth its owner's next miss, unless many such have used up the quota.
        let worth_taking = if quota::is_overdrawn() { 2 * KIB } else { 32 * KIB };
        let is_hoard = |cache: &Cache, bin: &Bin, class: Option<Class>| {
            cache.bytes_in(bin, class) >= worth_taking && bin.was_idle()
        };
        let caches = registry::some(CACHES).filter(|cache| cache.share.bytes() >= worth_taking);
        if sweep::bins(caches, false, is_hoard) {
            Shards::of(arena).into_iter().flat_map(Shards::glance).for_each(Shard::release_spares);
        }
    }
}

fn purge(scope: Scope, bytes: usize) -> usize {
    Arena::all().fold(0, |purged, arena| {
        purged + arena.purge(scope, bytes.saturating_sub(purged), |_| true)
    })
}

fn hollow_loose_spans(cutoff: u64) -> usize {
    let loose = Shards::everywhere().filter(|shard| shard.loose_bytes() > 0);
    loose.map(|shard| shard.hollow_spans(Some(cutoff))).sum()
}

/// Whether decay has `enough` bytes to see to, counting what the caches could take in without a word.
pub fn pending(enough: usize) -> bool {
    if budget::charged() < enough || settings().decay().is_never() {
        return false;
    }
    let of_shard =
        |shard: &Shard| shard.sums().spare + shard.loose_bytes() + home::remote_bytes(shard);
    let bins = if sync::heavy_fence_refused() { 0 } else { quota::granted() / 2 };
    let regions =
        Arena::all().flat_map(Arena::regions).filter(|it| it.totals.idle.load(Relaxed) > 0);
    let mut amounts = core::iter::once(bins)
        .chain(Shards::everywhere().map(of_shard))
        .chain(regions.map(|region| Scope::UNRESERVED.bytes_in(region, enough)))
        .chain(registry::caches().map(|cache| cache.slots.reach()));
    let mut sum = 0;
    amounts.any(|bytes| {
        sum += bytes;
        sum >= enough
    })
}
