//! Large blocks: hits in a thread's chunk slots, and otherwise runs and giants.

use crate::node::arena::Want;
use crate::node::desk::announce_idle_memory;
use crate::node::giant::Giant;
use crate::node::region::Region;
use crate::node::{Arena, Run};
use crate::policy::units::{
    CHUNK_MAX, FRAME, FRAME_ALIGNED_MIN, GIB, PAGE, PREAMBLE, Pages, RUN_MAX,
};
use crate::thread::cache::Cache;
use crate::thread::slots::Chunk;
use crate::thread::supply::{self, Reach};
use core::alloc::Layout;
use core::sync::atomic::Ordering::Relaxed;

/// A zeroed block this large is a table that is rarely used whole, and is not worth clearing.
const SPARSE_MIN: usize = GIB;

/// Who asks for a block.
#[derive(Clone, Copy)]
pub struct Requester {
    pub(super) arena: &'static Arena,
    pub(super) cache: Option<&'static Cache>,
    pub(super) reach: Reach,
}

impl Requester {
    pub fn this_thread() -> Option<Self> {
        let cache = Cache::for_allocating();
        Some(Self {
            arena: cache.map_or_else(Arena::current, Cache::arena)?,
            cache,
            reach: Reach::Nearest,
        })
    }

    /// Someone who wants this arena and no other.
    #[cfg(feature = "allocator-api2")]
    pub fn bound_to(arena: &'static Arena) -> Self {
        Self { arena, cache: None, reach: Reach::Here }
    }
}

/// The length of the run that holds a block of `size` bytes.
#[inline]
pub fn pages_for(size: usize) -> Pages {
    Pages::holding(if size < FRAME_ALIGNED_MIN { size } else { size.next_multiple_of(FRAME) })
}

pub(super) fn want_for(layout: Layout) -> Want {
    let unit = if layout.size() < FRAME_ALIGNED_MIN { PAGE } else { FRAME };
    Want { align: layout.align().max(unit) / PAGE, ..Want::block(pages_for(layout.size())) }
}

/// Whether a region can hold a block. Its pages are numbered from the end of its preamble, and so
/// tell nothing of a greater alignment.
pub(super) fn fits_a_region(layout: Layout) -> bool {
    layout.align() <= PREAMBLE && layout.size() + layout.align() <= RUN_MAX
}

/// Whether a large block is cached by threads. Such a block is never a giant.
#[inline]
pub(super) fn is_chunk(layout: Layout) -> bool {
    (1..=CHUNK_MAX).contains(&layout.size()) && layout.align() <= PAGE
}

/// Takes a chunk from this thread's slots.
#[inline]
pub fn take(layout: Layout) -> Option<usize> {
    let cache = Cache::current();
    (!cache.has_moved()).then(|| cache.take_chunk(layout)).flatten()
}

/// The same, if that can be done without asking which node the thread is on.
#[inline]
pub fn take_nearby(layout: Layout) -> Option<usize> {
    let cache = Cache::current();
    (!cache.roams.load(Relaxed)).then(|| cache.take_chunk(layout)).flatten()
}

/// Puts a chunk of this thread's own node in a slot, if one is open and empty.
///
/// # Safety
/// The block is large, was allocated with `layout`, and is the caller's to free.
#[inline]
pub unsafe fn put(block: usize, layout: Layout) -> bool {
    let cache = Cache::current();
    is_chunk(layout)
        // SAFETY: a chunk lies in a region.
        && cache.arena().is_some_and(|arena| core::ptr::eq(arena, unsafe { Region::of(block) }.arena))
        && cache.slots.put(Chunk::new(block, layout.size().div_ceil(PAGE)))
}

impl Cache {
    #[inline]
    fn take_chunk(&self, layout: Layout) -> Option<usize> {
        let pages = is_chunk(layout).then(|| layout.size().div_ceil(PAGE))?;
        let chunk = self.slots.take(|chunk| chunk.pages() == pages)?;
        self.chunk_hits.add(1);
        Some(chunk.address())
    }

    /// After a miss: frees the chunks that did not fit, so that they coalesce, and opens a slot.
    pub(super) fn chunk_missed(&self) {
        self.chunk_misses.add(1);
        self.release_chunks();
        if self.slots.open_one() {
            announce_idle_memory();
        }
    }

    /// Keeps a run of the cache's own arena in a slot, or frees it.
    pub(super) fn park(&self, run: Run) {
        if !self.slots.put(Chunk::new(run.extent().start, run.pages().0)) {
            run.release();
        }
    }
}

/// Allocates a large block from an arena, which knows which of its pages hold zeroes. A slot does
/// not, so zeroed blocks always come this way.
pub fn allocate(requester: Requester, layout: Layout, zeroed: bool) -> Option<usize> {
    let Requester { arena, cache, reach } = requester;
    if !fits_a_region(layout) {
        return supply::giant(arena, layout, 0).ok();
    }
    if let Some(cache) = cache.filter(|_| is_chunk(layout)) {
        cache.chunk_missed();
    }
    let run = supply::obtain(arena, want_for(layout), reach).ok()?;
    if zeroed {
        run.clear(layout.size() >= SPARSE_MIN);
    }
    Some(run.into_address())
}

/// Frees a large block without a cache.
///
/// # Safety
/// As for [`put`].
pub unsafe fn free(block: usize, layout: Layout) {
    // SAFETY: a large block is a giant or a run of this length, and the caller gives it up.
    unsafe {
        if let Some(giant) = giant_at(block, layout) {
            return giant.free();
        }
        let run = Run::from_parts(block, pages_for(layout.size()));
        if let Some(here) =
            Arena::current().filter(|here| !core::ptr::eq(*here, run.region().arena))
        {
            here.counters.cross_node_frees.fetch_add(1, Relaxed);
        }
        run.release();
    }
}

pub(super) fn giant_at(block: usize, layout: Layout) -> Option<&'static Giant> {
    (!is_chunk(layout)).then(|| Giant::at(block)).flatten()
}
