//! Resizes large blocks: in place where possible, and never through two copies of a huge one.

use crate::node::arena::Want;
use crate::node::giant::Giant;
use crate::node::settings::{hugetlb_size, settings};
use crate::node::{Run, budget, purge};
use crate::policy::units::{CHUNK_MAX, FRAME, MOVE_MIN, PAGE, Pages, RUN_MAX};
use crate::sys::memory::{self, Extent};
use crate::thread::cache::{Cache, run_of};
use crate::thread::large::{self, Requester, giant_at, is_chunk, pages_for, want_for};
use crate::thread::supply::{self, Reach};
use core::alloc::Layout;
use core::sync::atomic::Ordering::Relaxed;

/// Resizes a large block to another large size, and returns its address. After `None` the block is
/// as it was.
///
/// # Safety
/// The block was allocated with `old`, is the caller's, and `new` has the same alignment.
pub unsafe fn resize(
    requester: Requester,
    block: usize,
    old: Layout,
    new: Layout,
) -> Option<usize> {
    // The kernel keeps no greater alignment when it moves pages.
    let may_move = new.align() <= settings().page_size;
    let growth = new.size().saturating_sub(old.size());
    // SAFETY: the block is the caller's, and is a giant or a run of this length. A `Run` that is
    // dropped leaves the block with the caller.
    unsafe {
        let kept = match giant_at(block, old) {
            Some(_) if is_chunk(new) => None,
            Some(giant) => supply::insist(growth, || giant.resize(new.size(), may_move)).ok(),
            None => in_place(requester, Run::from_parts(block, pages_for(old.size())), new),
        };
        if kept.is_some() {
            return kept;
        }
        if old.size().min(new.size()) >= MOVE_MIN {
            return move_sparingly(requester, block, old, new, may_move);
        }
        let moved = allocate_growing(requester, new)?;
        copy(block, moved, old.size().min(new.size()));
        large::free(block, old);
        Some(moved)
    }
}

fn in_place(requester: Requester, mut run: Run, new: Layout) -> Option<usize> {
    let pages = pages_for(new.size());
    if pages <= run.pages() {
        run.split_off(pages).into_iter().for_each(Run::release);
        return Some(run.into_address());
    }
    if let Some(cache) = requester.cache {
        cache.grown_to[0].fetch_max(pages.0, Relaxed);
        if cache.lengthen(&mut run, pages) {
            return Some(run.into_address());
        }
    }
    let want = (new.size() <= RUN_MAX).then(|| run.continuation(pages)).flatten()?;
    // Moving would need still more memory, so this is worth every effort.
    run.append(supply::obtain(run.region().arena, want, Reach::Here).ok()?);
    Some(run.into_address())
}

impl Cache {
    /// Lengthens `run` to `pages` from the chunk that follows it, if a slot has one long enough.
    /// A shorter one is freed, to become part of whatever else follows.
    fn lengthen(&self, run: &mut Run, pages: Pages) -> bool {
        let end = run.extent().end();
        let Some(mut next) = self.slots.take(|chunk| chunk.address() == end).map(run_of) else {
            return false;
        };
        let more = Pages(pages.0 - run.pages().0);
        if next.pages() < more {
            next.release();
            return false;
        }
        next.split_off(more).into_iter().for_each(|rest| self.park(rest));
        run.append(next);
        true
    }
}

/// Notes that a small block of this thread's is growing into a large one.
pub fn start_growing(requester: Requester) {
    if let Some(Cache { grown_to, .. }) = requester.cache {
        grown_to.iter().fold(0, |later, pages| pages.swap(later, Relaxed));
    }
}

/// Allocates for a block that is growing, where it can grow on as far as the thread's last ones
/// did. The pages behind it wait in a slot, from which any thread that runs short can take them.
pub fn allocate_growing(requester: Requester, layout: Layout) -> Option<usize> {
    let pages = pages_for(layout.size());
    let roomy = requester.cache.filter(|_| is_chunk(layout)).and_then(|cache| {
        let [present, last, before] = &cache.grown_to;
        present.fetch_max(pages.0, Relaxed);
        let [last, before] = [last, before].map(|it| Pages(it.load(Relaxed).min(CHUNK_MAX / PAGE)));
        if last.max(before) <= pages {
            return None;
        }
        cache.chunk_missed();
        // The heap grows for what both of them reached. More is taken only if it is resident.
        let room = requester.arena.longest_idle().clamp(last.min(before), last.max(before));
        let mut run =
            supply::obtain(requester.arena, Want::block(room.max(pages)), Reach::Easy).ok()?;
        run.split_off(pages).into_iter().for_each(|rest| cache.park(rest));
        Some(run.into_address())
    });
    roomy.or_else(|| large::allocate(requester, layout, false))
}

/// Moves a block of which two copies would matter.
///
/// # Safety
/// As for [`resize`].
unsafe fn move_sparingly(
    requester: Requester,
    block: usize,
    old: Layout,
    new: Layout,
    may_move: bool,
) -> Option<usize> {
    let is_giant = giant_at(block, old).is_some();
    let size = old.size().min(new.size());
    // SAFETY: the block is the caller's, and is a run of this length unless it is a giant. Each
    // piece of it is given up only once it has been copied.
    unsafe {
        let as_run = || Run::from_parts(block, pages_for(old.size()));
        // A copy into memory that is resident anyway costs no more of it, and keeps it in use.
        if let Some(run) =
            large::fits_a_region(new).then(|| requester.arena.take(want_for(new))).flatten()
        {
            copy(block, run.extent().start, size);
            large::free(block, old);
            return Some(run.into_address());
        }
        if may_move
            && !is_giant
            && let Ok(moved) =
                supply::insist(new.size() - size, || Giant::from_run(as_run(), new.size()))
        {
            return Some(moved);
        }
        // If the limit has no room for both blocks, the new one is paid for as the old one goes.
        let goes_in_pieces = !is_giant && hugetlb_size().is_none();
        let (moved, is_owed) = match large::allocate(requester, new, false) {
            Some(moved) => (moved, false),
            None if goes_in_pieces => (supply::giant(requester.arena, new, size).ok()?, true),
            None => return None,
        };
        let (mut rest, mut offset) = ((!is_giant).then(as_run), 0);
        while offset < size {
            // Only whole frames are given back, so a piece ends on one.
            let step = CHUNK_MAX - (block + offset) % FRAME;
            let len = step.min(size - offset);
            copy(block + offset, moved + offset, len);
            budget::charge_anyway(if is_owed { len } else { 0 });
            match rest.take() {
                Some(mut piece) => {
                    rest = piece.split_off(Pages::holding(step));
                    piece.release_now();
                }
                None => _ = memory::discard(Extent::new(block + offset, len)),
            }
            offset += len;
        }
        rest.into_iter().for_each(Run::release);
        if is_giant {
            large::free(block, old);
        }
        // The old block's two ends may still be charged.
        purge::anywhere(budget::excess());
        Some(moved)
    }
}

/// # Safety
/// Both are blocks of at least `len` bytes that the caller owns.
unsafe fn copy(from: usize, to: usize, len: usize) {
    // SAFETY: distinct blocks do not overlap.
    unsafe { memory::pointer::<u8>(to).copy_from_nonoverlapping(memory::pointer(from), len) };
}
