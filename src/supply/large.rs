//! Large blocks: hits in a thread's chunk slots, and otherwise runs and direct mappings.

use super::obtain::{self, Reach, insist, obtain};
use super::reclaim::{Level, reclaim};
use super::{evidence, writers};
use crate::cache::slots::SLOTS;
use crate::cache::{Cache, life, registry, sampling};
use crate::pages::direct::Direct;
use crate::pages::want::{Purpose, Want};
use crate::pages::{Arena, Run, contents, mapping, purge};
use crate::policy::band::Band;
use crate::policy::units::{
    CHUNK_MAX, HUGE_ALIGNED_MIN, HUGE_PAGE, MIB, PAGE, PREAMBLE, Pages, RUN_MAX,
};
use crate::process::helper_state::HELPER;
use crate::process::settings::{self, settings};
use crate::process::{budget, huge_pages, placement};
use crate::sys::memory::Extent;
use core::alloc::Layout;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// A chunk shorter than this takes too little time to fill for threads to get each from a region, under its
/// lock. So a thread cuts those from the chunks in its slots, which it joins up to twice this length.
const SHORT: Pages = Pages(HUGE_PAGE / PAGE);
const JOINED_MAX: Pages = Pages(2 * SHORT.0);

/// Who asks for a block.
#[derive(Clone, Copy)]
pub struct Requester {
    pub(super) arena: &'static Arena,
    pub(super) cache: Option<&'static Cache>,
    pub(super) reach: Reach,
}

impl Requester {
    #[inline(always)]
    pub fn this_thread() -> Option<Self> {
        let cache = life::for_allocating();
        Some(Self {
            arena: cache.map_or_else(Arena::current, Cache::arena)?,
            cache,
            reach: Reach::Nearest,
        })
    }

    /// Someone who wants this arena and no other.
    pub fn bound_to(arena: &'static Arena) -> Self {
        Self { arena, cache: None, reach: Reach::Here }
    }

    /// The same, or one who is bound to the arena of `block` if that is placed memory.
    pub(super) fn keeping_place_of(self, block: &Large) -> Self {
        let arena = || match block {
            Large::Run(run) => Arena::of(run.region()),
            Large::Direct(direct) => direct.arena(),
        };
        let arena = placement::is_asked_for().then(arena).flatten();
        arena.filter(|it| it.site.holds_against(self.arena.site)).map_or(self, Self::bound_to)
    }
}

/// A large block. Whoever has the value owns it.
pub enum Large {
    Run(Run),
    Direct(Direct),
}

impl Large {
    /// Takes ownership of a block.
    ///
    /// # Safety
    /// The block is large, was allocated with `layout`, and is the caller's.
    #[inline]
    pub unsafe fn from_parts(address: usize, layout: Layout) -> Self {
        // SAFETY: as the caller promises, and what is no direct mapping is a run of this length.
        unsafe {
            match (!is_chunk(layout)).then(|| Direct::at(address)).flatten() {
                Some(direct) => Self::Direct(direct),
                None => Self::Run(Run::from_parts(address, pages_for(layout.size()))),
            }
        }
    }

    pub fn extent(&self) -> Extent {
        match self {
            Self::Run(run) => run.extent(),
            Self::Direct(direct) => direct.extent(),
        }
    }

    pub fn address(&self) -> usize {
        self.extent().start
    }

    /// Frees it without a cache.
    pub fn free(self) {
        match self {
            Self::Direct(direct) => direct.free(),
            Self::Run(run) => {
                let site = run.region().account.site;
                if let Some(here) = Arena::current().filter(|here| here.site.is_far_from(site)) {
                    here.counters.cross_node_frees.fetch_add(1, Relaxed);
                }
                let length = run.pages();
                give_up(run, length);
            }
        }
    }
}

/// The length of the run that holds a block of `size` bytes.
#[inline]
pub fn pages_for(size: usize) -> Pages {
    Pages::holding(if size < HUGE_ALIGNED_MIN { size } else { size.next_multiple_of(HUGE_PAGE) })
}

/// The request for a block of `band`. One whose alignment leaves gaps is of none.
pub(super) fn want_for(layout: Layout, band: Band) -> Want {
    let unit = if layout.size() < HUGE_ALIGNED_MIN { PAGE } else { HUGE_PAGE };
    let has_gaps = layout.align() > PAGE
        && layout.size().next_multiple_of(layout.align()) - layout.size() > layout.size() / 8;
    let mut want =
        Want::new(layout.size(), Purpose::Block, if has_gaps { Band::NONE } else { band });
    (want.pages, want.align) = (pages_for(layout.size()), layout.align().max(unit) / PAGE);
    want
}

/// Whether a region can hold a block. Its pages are numbered from the end of its preamble, and so
/// tell nothing of a greater alignment.
pub(super) fn fits_a_region(layout: Layout) -> bool {
    layout.align() <= PREAMBLE && layout.size() + layout.align() <= RUN_MAX
}

/// Whether a large block is cached by threads. Such a block is never a direct mapping.
#[inline]
pub fn is_chunk(layout: Layout) -> bool {
    (1..=CHUNK_MAX).contains(&layout.size()) && layout.align() <= PAGE
}

/// Takes a chunk from this thread's slots.
#[inline]
pub fn take(layout: Layout) -> Option<Run> {
    let cache = life::current();
    (!life::has_moved(cache)).then(|| take_chunk(cache, layout)).flatten()
}

/// The same, if that can be done without asking which node the thread is on.
#[inline]
pub fn take_nearby(layout: Layout) -> Option<Run> {
    let cache = life::current();
    (!cache.roams.load(Relaxed)).then(|| take_chunk(cache, layout)).flatten()
}

#[inline]
fn take_chunk(cache: &Cache, layout: Layout) -> Option<Run> {
    let wanted = is_chunk(layout).then(|| layout.size().div_ceil(PAGE))?;
    cache.slots.take(|_, pages| pages == wanted).inspect(|_| {
        cache.chunk_hits.add(1);
        cache.bytes_given.add(layout.size() as u64);
    })
}

/// Puts a chunk of this thread's own node in a slot, if one is open to it. Says whether it did.
///
/// # Safety
/// As for [`Large::from_parts`]. After `false` the block is still the caller's.
#[inline]
pub unsafe fn put(address: usize, layout: Layout) -> bool {
    let cache = life::current();
    is_chunk(layout) && {
        // SAFETY: a chunk is a run of this length.
        let chunk = unsafe { Run::from_parts(address, Pages(layout.size().div_ceil(PAGE))) };
        cache.arena().is_some_and(|arena| arena.owns(chunk.region()))
            && cache.slots.put(chunk).is_ok()
    }
}

/// Frees a block that [`put`] has declined.
pub fn free(block: Large, layout: Layout) {
    let cache = life::current();
    match block {
        Large::Run(run)
            if is_chunk(layout)
                && cache.arena().is_some_and(|it| it.owns(run.region()))
                && writers::may_park(cache, &run) =>
        {
            match run.pages() < SHORT && (1..JOINED_MAX.bytes()).contains(&cache.slots.bytes()) {
                true => join_in_slots(cache, Some(run)),
                false => park(cache, run),
            }
        }
        block => block.free(),
    }
}

/// Keeps a chunk of the cache's own arena in a slot, or frees it.
pub(super) fn park(cache: &Cache, chunk: Run) {
    let length = chunk.pages();
    // A hit in a slot is neither sampled nor checked against the limit.
    let is_admitted =
        !sampling::is_on() && !budget::is_far_past_limit() && cache.slots.admit(length);
    cache.slots.put(chunk).unwrap_or_else(|chunk| give_up(chunk, length));
    if is_admitted {
        HELPER.note_free(cache.slots.reach());
    }
}

/// Parks the shorter chunks of the slots anew, and `another`, with neighbours joined. The longest go first.
fn join_in_slots(cache: &Cache, mut another: Option<Run>) {
    let take = || cache.slots.take(|_, pages| (1..JOINED_MAX.0).contains(&pages));
    let mut chunks: [_; SLOTS + 1] = core::array::from_fn(|_| another.take().or_else(take));
    Run::join(&mut chunks, JOINED_MAX);
    chunks.sort_unstable_by_key(|chunk| chunk.as_ref().map(Run::pages));
    chunks.into_iter().rev().flatten().for_each(|chunk| park(cache, chunk));
}

/// Cuts a short chunk from one in the slots.
#[inline]
fn cut_from_slots(cache: &Cache, layout: Layout) -> Option<Run> {
    let want = &is_chunk(layout).then(|| want_for(layout, Band::of(layout.size(), false)))?;
    if want.pages >= SHORT || cache.slots.bytes() < want.pages.bytes() {
        return None;
    }
    let take = || cache.slots.take(|_, pages| (want.pages..=JOINED_MAX).contains(&Pages(pages)));
    let mut run = take().or_else(|| (join_in_slots(cache, None), take()).1)?;
    if !obtain::may_reuse(want, run.region().kind) {
        run.release();
        return None;
    }
    run.split_off(want.pages).into_iter().for_each(|rest| park(cache, rest));
    cache.chunk_hits.add(1);
    Some(run)
}

/// After a miss: frees the chunks that did not fit, so that they coalesce, and opens a slot.
pub(super) fn note_miss(cache: &'static Cache) {
    registry::note_taker(cache);
    cache.chunk_misses.add(1);
    cache.release_chunks();
    if cache.slots.open_one() {
        HELPER.note_free(cache.slots.reach());
    }
}

/// Frees a run that is all or the end of a block of `length`.
pub(super) fn give_up(run: Run, length: Pages) {
    let bytes = run.pages().bytes();
    // glibc unmaps a block that is no chunk. Here it stays if it is in RAM and on its node.
    let (extent, must_go) = (run.extent(), writers::must_go(&run, length.bytes()));
    if must_go {
        review_before_it_goes(length.bytes());
    }
    if length.bytes() <= CHUNK_MAX {
        if must_go { purge::release_now(run) } else { run.release() }
    } else if settings::probe_locking()
        || must_go
        || (!contents::has_been_used(&run) && evidence::is_barely_written(extent, length.bytes()))
    {
        purge::unmap_block(run).unwrap_or_else(|run| {
            contents::shed(&run);
            purge::release_now(run);
        });
    } else {
        contents::shed(&run);
        run.release();
    }
    if budget::memory_is_low() {
        relieve_soon(bytes);
    }
}

/// A block may be its band's sample, and would pass for one that was never written.
#[cold]
fn review_before_it_goes(size: usize) {
    for is_zeroed in [false, true] {
        evidence::review(&Want::new(size, Purpose::Block, Band::of(size, is_zeroed)));
    }
}

/// Near a limit, gives back what the system needs, once enough has been freed to be worth asking.
#[cold]
fn relieve_soon(freed: usize) {
    /// Asking takes tens of microseconds, far less than writing this much did.
    const WORTH_ASKING: usize = 16 * MIB;
    static UNCHECKED: AtomicUsize = AtomicUsize::new(0);
    if UNCHECKED.fetch_add(freed, Relaxed) + freed >= WORTH_ASKING {
        UNCHECKED.store(0, Relaxed);
        reclaim(Level::Short, budget::read_headroom().to_keep.min(0).unsigned_abs());
    }
}

/// Allocates a large block that no slot holds as it is.
#[inline]
pub fn allocate(requester: Requester, layout: Layout, is_zeroed: bool) -> Option<Large> {
    let cut = requester.cache.filter(|_| !is_zeroed).and_then(|it| cut_from_slots(it, layout));
    cut.map(Large::Run)
        .or_else(|| from_arena(requester, layout, is_zeroed, Band::of(layout.size(), is_zeroed)))
}

/// Allocates a large block from an arena, which knows which of its pages hold zeroes. A slot does
/// not, so none serves a zeroed block, or a copy that leaves out zeroes.
#[inline]
pub(super) fn from_arena(
    requester: Requester,
    layout: Layout,
    is_zeroed: bool,
    band: Band,
) -> Option<Large> {
    let Requester { arena, cache, reach } = requester;
    if !fits_a_region(layout) {
        return map_direct(arena, layout, is_zeroed, 0).map(Large::Direct);
    }
    let cache = cache.filter(|_| is_chunk(layout));
    let mut want = want_for(layout, band);
    want.is_zeroed = is_zeroed;
    cache.inspect(|cache| note_miss(cache));
    let run = obtain(arena, &want, reach).ok()?;
    cache.inspect(|cache| writers::note_chunk(cache, &run));
    Some(Large::Run(run))
}

/// Maps a block that no region could hold. The caller sees to the charge for `paid` of its bytes.
pub(super) fn map_direct(
    arena: &'static Arena,
    layout: Layout,
    is_zeroed: bool,
    paid: usize,
) -> Option<Direct> {
    // Mapping comes first, so that a request that is bound to fail does not cost the free pages.
    let direct =
        insist(layout.size() - paid, || Direct::map(arena, layout, is_zeroed, paid)).ok()?;
    obtain::make_room_on(arena, layout.size());
    back(&direct, layout.size());
    Some(direct)
}

/// Advises a direct mapping that has grown by `bytes`. Its evidence can come only from a survey.
pub(super) fn back(direct: &Direct, bytes: usize) {
    budget::note_fresh(bytes);
    let is_forced = settings().options.prefault == Some(true);
    match obtain::make_room(bytes) && is_forced && huge_pages::are_available() {
        true => mapping::advise(direct.extent(), true),
        false => evidence::call_for_survey(bytes),
    }
}
