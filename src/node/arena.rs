//! An arena: the free pages of one node, and how those that are resident go out and come back.

use crate::node::budget::Gauge;
use crate::node::desk::{Desk, announce_idle_memory};
use crate::node::permanent::{self, Link};
use crate::node::placement::Site;
use crate::node::region::{Locked, Region, Totals};
use crate::node::settings::settings;
use crate::node::shard::{SHARDS_PER_ARENA, Shard};
use crate::node::{Run, budget};
use crate::policy::class::Class;
use crate::policy::page_map::{Fit, frames_over, split};
use crate::policy::units::{CHUNK_MAX, PAGE, PAGES_PER_FRAME, Pages};
use crate::sys::clock;
use crate::sys::ids::NodeSet;
use crate::sys::lock::{Hold, Lock};
use crate::sys::memory;
use crate::sys::sync::AtomicU32;
use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, AtomicUsize};

/// What a run is wanted for.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Purpose {
    Span(Class),
    /// A large block of this length, or the end of one.
    Block(Pages),
    /// To be prefaulted by the helper and freed.
    Stock,
    /// To be prefaulted by `reserve` and freed.
    Reserve,
}

/// A request for a run.
#[derive(Clone, Copy, Debug)]
pub struct Want {
    pub pages: Pages,
    /// In pages.
    pub align: usize,
    /// The address that the run must start at, to lengthen the run before it.
    pub at: Option<usize>,
    pub purpose: Purpose,
}

impl Want {
    pub const fn new(pages: Pages, purpose: Purpose) -> Self {
        Self { pages, align: 1, at: None, purpose }
    }

    pub const fn span(class: Class) -> Self {
        Self::new(class.span_pages(), Purpose::Span(class))
    }

    pub const fn block(pages: Pages) -> Self {
        Self::new(pages, Purpose::Block(pages))
    }

    /// Whether fresh pages for it are likely to be written soon.
    pub fn is_dense(&self) -> bool {
        !matches!(self.purpose, Purpose::Block(pages) if pages.bytes() > CHUNK_MAX)
    }

    pub(super) fn sheets(&self) -> u8 {
        match self.purpose {
            Purpose::Span(class) => super::span::sheets(class),
            _ => 0,
        }
    }

    /// Whether `region` can hold the run at all.
    pub(super) fn suits(&self, region: &Region) -> bool {
        // SAFETY: the page before `at` is the last of a run.
        self.at.is_none_or(|at| core::ptr::eq(unsafe { Region::of(at - 1) }, region))
    }

    /// The pages that `at` names.
    pub(super) fn fixed_range(&self) -> Option<Range<usize>> {
        let first = Region::page_number(self.at? - 1) + 1;
        Some(first..first + self.pages.0)
    }

    #[inline]
    pub(super) fn find(&self, region: &Locked, fit: Fit) -> Option<Range<usize>> {
        match self.fixed_range() {
            Some(pages) => region.map.accepts(fit, &pages).then_some(pages),
            None => region.map.find(fit, self.pages.0, self.align),
        }
    }
}

/// What has happened in an arena. Amounts of memory are in bytes.
#[repr(align(128))]
pub struct Counters {
    /// Large blocks that the program or a thread's cache holds.
    pub large: AtomicUsize,
    /// Those of them that have a mapping of their own.
    pub giant: AtomicUsize,
    pub mapped: AtomicUsize,
    pub peak: AtomicUsize,
    pub prefaulted_by_workers: AtomicU64,
    pub prefaulted_by_helper: AtomicU64,
    pub purged: AtomicU64,
    pub purges: AtomicU64,
    pub spills: AtomicU64,
    pub cross_node_frees: AtomicU64,
    /// The tallies of the caches that have left, less what the present ones came with.
    pub left_behind: [AtomicI64; 4],
}

impl Counters {
    pub(super) fn prefaulted(&self, purpose: Purpose) -> &AtomicU64 {
        match purpose {
            Purpose::Stock => &self.prefaulted_by_helper,
            _ => &self.prefaulted_by_workers,
        }
    }
}

/// The memory of one node.
pub struct Arena {
    pub site: Site,
    /// Counts from one, in order of creation.
    pub number: u16,
    pub(super) regions: Link<Region>,
    pub(super) shards: [Link<Shard>; SHARDS_PER_ARENA],
    /// Held while free pages are out of the map to be purged or stocked. Whoever must see all
    /// free memory, such as a request at the limit, waits for it.
    pub chores: Lock<()>,
    /// Held while mapping. The kernel would let only one thread do that anyway.
    pub(super) mapping: Lock<()>,
    pub(super) node_slack: Gauge,
    pub(super) has_left_nursery: AtomicBool,
    pub(super) has_collapsed_nursery: AtomicBool,
    pub counters: Counters,
    pub desk: Desk,
}

const SITES: usize = 8 * size_of::<NodeSet>() + 1;

/// With [`SHARDS_PER_ARENA`], as many as a tag can name.
pub const ARENAS_MAX: usize = (u16::MAX as usize + 1) / SHARDS_PER_ARENA;

static BY_SITE: [Link<Arena>; SITES] = [const { Link::new() }; _];
static BY_NUMBER: [Link<Arena>; ARENAS_MAX] = [const { Link::new() }; _];
static FOUNDING: Lock<()> = Lock::with_state(AtomicU32::new(0));

impl Arena {
    /// The arena at `site`, which is founded on first use.
    #[inline]
    pub fn at(site: Site) -> Option<&'static Self> {
        let link = BY_SITE.get(match site {
            Site::Spread => 0,
            Site::On(node) => node.0 as usize + 1,
        })?;
        link.get().or_else(|| Self::found(site, link))
    }

    #[cold]
    fn found(site: Site, link: &Link<Self>) -> Option<&'static Self> {
        let _guard = FOUNDING.lock();
        if link.get().is_none() {
            let number = Self::all().count() + 1;
            let by_number = BY_NUMBER.get(number)?;
            // SAFETY: every field is an integer, an atomic, an open lock or `Site::Spread`.
            let arena = unsafe { permanent::zeroed::<Self>() }?;
            (arena.site, arena.number) = (site, number as u16);
            by_number.set(arena);
            link.set(arena);
        }
        link.get()
    }

    /// The arena that the calling thread should allocate from.
    #[inline]
    pub fn current() -> Option<&'static Self> {
        Self::at(settings().plan.current_site())
    }

    #[inline]
    pub(super) fn numbered(number: usize) -> Option<&'static Self> {
        BY_NUMBER.get(number)?.get()
    }

    pub fn all() -> impl Iterator<Item = &'static Self> {
        (1..).map_while(Self::numbered)
    }

    /// Visits every lock of this layer, in the order in which they are taken.
    pub fn each_lock(mut visit: impl FnMut(&'static dyn Hold)) {
        visit(&FOUNDING);
        Self::all().for_each(|arena| visit(&arena.chores));
        Self::all().for_each(|arena| visit(&arena.mapping));
        Self::all().flat_map(Self::shards).flat_map(Shard::tray_locks).for_each(&mut visit);
        Self::all().flat_map(Self::shards).for_each(|shard| visit(shard.lock()));
        Self::all().flat_map(Self::regions).for_each(|region| visit(&region.map));
        visit(super::giant::lock());
        visit(permanent::lock());
    }

    #[inline]
    pub fn regions(&self) -> impl Iterator<Item = &'static Region> + use<> {
        self.regions.chain(|region| &region.next)
    }

    /// One of the regions' totals, summed, in bytes.
    pub fn total(&self, pick: fn(&Totals) -> &AtomicUsize) -> usize {
        self.regions().map(|region| pick(&region.totals).load(Relaxed)).sum::<usize>() * PAGE
    }

    /// The bytes of its resident pages and its giants.
    pub fn resident(&self) -> usize {
        self.total(|totals| &totals.resident) + self.counters.giant.load(Relaxed)
    }

    /// Brings the peaks up to date, once what was charged has really been obtained.
    pub(super) fn note_peak(&self) {
        self.counters.peak.fetch_max(self.resident(), Relaxed);
        budget::note_peak();
    }

    /// The most resident pages that were free in a row a moment ago.
    pub fn longest_idle(&self) -> Pages {
        let lengths = self.regions().map(|region| region.totals.longest_idle.load(Relaxed));
        Pages(lengths.max().unwrap_or(0))
    }

    /// Takes the lowest run that fits and is resident already.
    pub fn take(&self, want: Want) -> Option<Run> {
        let may_fit = |region: &&Region| {
            region.totals.longest_idle.load(Relaxed) >= want.pages.0 && want.suits(region)
        };
        self.regions().filter(may_fit).find_map(|region| {
            let mut locked = region.lock();
            let pages = want.find(&locked, Fit::Resident)?;
            let stocked = |(index, mask)| {
                locked.map.frame(index).stock() & !locked.map.frame(index).reserved & mask != 0
            };
            let from_stock = split(&pages).any(stocked);
            let run = locked.take(&pages, want.sheets());
            drop(locked);
            self.note_taken(want, from_stock);
            Some(run)
        })
    }

    pub(super) fn note_taken(&self, want: Want, fresh: bool) {
        let bytes = want.pages.bytes();
        if fresh {
            self.wish_for_helper();
        }
        match want.purpose {
            Purpose::Block(_) => _ = self.counters.large.fetch_add(bytes, Relaxed),
            Purpose::Span(_) => {}
            Purpose::Stock | Purpose::Reserve => return,
        }
        if fresh && want.is_dense() {
            self.note_demand(bytes);
        }
    }
}

impl Run {
    /// Gives a large block, or part of one, back to its arena.
    pub fn release(self) {
        let (region, pages) = (self.region(), self.range());
        region.arena.counters.large.fetch_sub(self.pages().bytes(), Relaxed);
        let unsure =
            |locked: &Locked| frames_over(&pages).any(|index| locked.map.frame(index).unsure);
        let now = clock::millis();
        let mut locked = region.lock();
        if pages.len() > PAGES_PER_FRAME && unsure(&locked) {
            drop(locked);
            self.settle(now);
        } else {
            locked.put(self, now);
            drop(locked);
        }
        region.arena.wish_for_helper();
        announce_idle_memory();
        if budget::memory_is_low() {
            super::purge::relieve_soon(pages.len() * PAGE);
        }
    }

    /// Gives the pages of a span that has ended back to their arena.
    pub(super) fn vacate(self, now: u64) {
        self.region().lock().put(self, now);
    }

    /// Makes the run read as zeroes. Only pages that have been used before need anything done:
    /// they are written to, or if the run is `sparse` and made of whole frames, discarded.
    pub fn clear(&self, sparse: bool) {
        let (region, mut rest) = (self.region(), self.range());
        if sparse && self.discard_in_place() {
            return;
        }
        while let Some(dirty) =
            { region.lock().map.stretch(&rest, usize::MAX, |frame| frame.dirty) }
        {
            let extent = region.extent(&dirty);
            // SAFETY: the pages are part of this run.
            unsafe { memory::pointer::<u8>(extent.start).write_bytes(0, extent.len) };
            rest.start = dirty.end;
        }
    }
}

impl Locked {
    /// Frees a run that has been used.
    #[inline]
    pub(super) fn put(&mut self, run: Run, now: u64) {
        self.edit(&run.range(), |frame, mask| {
            debug_assert_eq!(frame.free & mask, 0, "pages freed twice");
            frame.free |= mask;
            frame.dirty |= mask;
            frame.freed_at = now;
        });
    }
}
