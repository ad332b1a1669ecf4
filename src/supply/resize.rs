//! Resizes large blocks: in place where possible, and never through two copies of a huge one.

use super::large::{self, Large, Requester, is_chunk, pages_for, want_for};
use super::obtain::{self, Reach, insist, obtain};
use super::reclaim::{Level, reclaim};
use crate::cache::Cache;
use crate::pages::direct::Direct;
use crate::pages::want::{Purpose, Want};
use crate::pages::{Arena, Run, contents, purge};
use crate::policy::band::Band;
use crate::policy::growth;
use crate::policy::units::{CHUNK_MAX, HUGE_PAGE, KIB, MOVE_MIN, PAGE, Pages, RUN_MAX};
use crate::process::budget;
use crate::process::settings::{self, settings};
use crate::sys::memory::{self, Extent};
use core::alloc::Layout;
use core::sync::atomic::Ordering::Relaxed;

/// Resizes a large block from `old` to another large size, or returns it as it was.
pub fn resize(
    requester: Requester,
    block: Large,
    old: Layout,
    new: Layout,
) -> Result<Large, Large> {
    let requester = requester.keeping_place_of(&block);
    // The kernel keeps no greater alignment when it moves pages, and adds untouched ones.
    let may_move = new.align() <= settings().page_size
        && !settings().plan.places_by_touch(requester.arena.site);
    let (growth, size) = (new.size().saturating_sub(old.size()), old.size().min(new.size()));
    let block = match block {
        Large::Direct(mut direct) if !is_chunk(new) => {
            match insist(growth, || direct.resize(new.size(), may_move)) {
                Ok(()) => {
                    large::back(&direct, growth);
                    return Ok(Large::Direct(direct));
                }
                Err(_) => Large::Direct(direct),
            }
        }
        Large::Run(run) => match in_place(requester, run, new) {
            Ok(run) => return Ok(Large::Run(run)),
            Err(run) => Large::Run(run),
        },
        direct => direct,
    };
    if size >= MOVE_MIN {
        return move_sparingly(requester, block, size, new, may_move);
    }
    let roomy = growth::is_small_step(old.size(), new.size())
        .then(|| allocate_with_promise(requester, new))
        .flatten();
    let is_roomy = roomy.is_some();
    let Some(moved) = roomy.or_else(|| allocate_growing(requester, new)) else { return Err(block) };
    let is_fresh = copy(&block, &moved, size);
    match block {
        // No block that grows like this one will fit where it was.
        Large::Run(run) if is_roomy && is_fresh && old.size() <= CHUNK_MAX => {
            purge::release_now(run)
        }
        block => block.free(),
    }
    Ok(moved)
}

fn in_place(requester: Requester, mut run: Run, new: Layout) -> Result<Run, Run> {
    let (length, pages) = (run.pages(), pages_for(new.size()));
    if pages <= length {
        run.split_off(pages).into_iter().for_each(|rest| large::give_up(rest, length));
        return Ok(run);
    }
    let more = Pages(pages.0 - length.0);
    let parked = requester.cache.and_then(|cache| {
        cache.grown_to[0].fetch_max(pages.0, Relaxed);
        take_parked(cache, run.extent().end(), more)
    });
    let next = parked.or_else(|| {
        let want = Some(Want::behind(&run, more))
            .filter(|want| new.size() <= RUN_MAX && !want.is_blocked())?;
        // Moving would need still more memory, so this is worth every effort.
        obtain(Arena::of(run.region())?, &want, Reach::Here).ok()
    });
    match next.map(|next| run.append(next).map_err(Run::release)) {
        Some(Ok(())) => Ok(run),
        _ => Err(run),
    }
}

/// Takes `pages` at `address` from a slot, if a chunk there is long enough. A shorter one is freed,
/// to become part of whatever else follows.
fn take_parked(cache: &Cache, address: usize, pages: Pages) -> Option<Run> {
    let mut next = cache.slots.take(|start, _| start == address)?;
    if next.pages() < pages {
        next.release();
        return None;
    }
    next.split_off(pages).into_iter().for_each(|rest| large::park(cache, rest));
    Some(next)
}

/// Notes that a small block of this thread's is growing into a large one.
pub fn start_growing(requester: Requester) {
    if let Some(Cache { grown_to, .. }) = requester.cache {
        grown_to.iter().fold(0, |later, pages| pages.swap(later, Relaxed));
    }
}

/// Allocates for a block that is growing, where it can grow on as far as the thread's last ones
/// did. The pages behind it wait in a slot, from which any thread that runs short can take them.
pub fn allocate_growing(requester: Requester, layout: Layout) -> Option<Large> {
    let pages = pages_for(layout.size());
    let roomy = requester.cache.filter(|_| is_chunk(layout)).and_then(|cache| {
        let [present, last, before] = &cache.grown_to;
        present.fetch_max(pages.0, Relaxed);
        let [last, before] = [last, before].map(|it| Pages(it.load(Relaxed).min(CHUNK_MAX / PAGE)));
        if last.max(before) <= pages {
            return None;
        }
        large::note_miss(cache);
        // The heap grows for what both of them reached. More is taken only if it is resident.
        let room = requester.arena.longest_idle().clamp(last.min(before), last.max(before));
        let want = Want::new(room.max(pages).bytes(), Purpose::Block, Band::GROWTH);
        let mut run = obtain(requester.arena, &want, Reach::Easy).ok()?;
        run.split_off(pages).into_iter().for_each(|rest| large::park(cache, rest));
        Some(Large::Run(run))
    });
    roomy.or_else(|| large::from_arena(requester, layout, false, Band::GROWTH))
}

/// Allocates for a block that grows in small steps and has met another, with free pages behind it that
/// no other block gets. Each move so multiplies its room, and growth takes linear time in all.
fn allocate_with_promise(requester: Requester, layout: Layout) -> Option<Large> {
    let mut want = want_for(layout, Band::GROWTH);
    let promised = requester.arena.total(|totals| &totals.promised);
    want.room = growth::room(want.pages, promised, settings::addresses_are_scarce());
    let fits =
        large::fits_a_region(layout) && (want.pages.0 + want.room.0 + want.align) * PAGE <= RUN_MAX;
    fits.then(|| obtain(requester.arena, &want, Reach::Easy).ok().map(Large::Run)).flatten()
}

/// Moves the first `size` bytes of a block of which two copies would matter.
fn move_sparingly(
    requester: Requester,
    block: Large,
    size: usize,
    new: Layout,
    may_move: bool,
) -> Result<Large, Large> {
    // A copy into memory that is resident anyway costs no more of it, and keeps it in use.
    let want = want_for(new, Band::GROWTH);
    let resident =
        large::fits_a_region(new).then(|| obtain::take(requester.arena, &want)).flatten();
    if let Some(moved) = resident.map(|taken| Large::Run(obtain::hand_out(&want, taken))) {
        copy(&block, &moved, size);
        block.free();
        return Ok(moved);
    }
    let block = match block {
        Large::Run(run) if may_move => match remap(run, size, new) {
            Ok(direct) => return Ok(Large::Direct(direct)),
            Err(run) => Large::Run(run),
        },
        block => block,
    };
    // If the limit has no room for both blocks, the new one is paid for as the old one goes.
    let goes_in_pieces = matches!(&block, Large::Run(run) if !run.region().is_pooled());
    let on_credit =
        || large::map_direct(requester.arena, new, false, size).map(|it| (Large::Direct(it), true));
    let paid = large::from_arena(requester, new, false, Band::GROWTH).map(|moved| (moved, false));
    let Some((moved, is_owed)) = paid.or_else(|| goes_in_pieces.then(on_credit).flatten()) else {
        return Err(block);
    };
    move_in_pieces(block, &moved, size, is_owed);
    Ok(moved)
}

/// Has the kernel move the pages of a run.
fn remap(run: Run, size: usize, new: Layout) -> Result<Direct, Run> {
    let mut moved = Err(run);
    _ = insist(new.size() - size, || Direct::replace(&mut moved, new.size()));
    moved.inspect(|direct| large::back(direct, new.size() - size))
}

/// Copies and gives back a huge page at a time. If the new block `is_owed` for, each piece hands its
/// charge over before it goes, so that no other thread can take that room.
fn move_in_pieces(mut block: Large, moved: &Large, size: usize, is_owed: bool) {
    let (start, mut offset) = (block.address(), 0);
    if let Large::Run(run) = &block {
        settings::probe_locking();
        contents::shed(run);
    }
    loop {
        let step = HUGE_PAGE - (start + offset) % HUGE_PAGE;
        let len = step.min(size - offset);
        // SAFETY: both stretches lie in blocks that we own, and the old one's has not been given up.
        unsafe {
            copy_bytes(Extent::new(start + offset, len), moved.address() + offset, is_fresh(moved))
        };
        budget::charge_anyway(if is_owed { len } else { 0 });
        offset += len;
        block = match block {
            Large::Run(mut piece) => {
                let rest = piece.split_off(Pages::holding(step));
                purge::release_now(piece);
                let Some(rest) = rest else { break };
                Large::Run(rest)
            }
            direct => {
                // SAFETY: that part of the block has been copied.
                _ = unsafe { memory::discard(Extent::new(start + offset - len, len)) };
                direct
            }
        };
        if offset == size {
            block.free();
            break;
        }
    }
    // The kernel may have refused a piece.
    reclaim(Level::Short, budget::excess());
}

fn is_fresh(block: &Large) -> bool {
    match block {
        Large::Run(run) => contents::is_zero(run),
        Large::Direct(_) => true,
    }
}

/// Copies the first `size` bytes of one block to a new one, and says whether that was fresh.
fn copy(from: &Large, to: &Large, size: usize) -> bool {
    let (size, is_fresh) = (size.min(from.extent().len).min(to.extent().len), is_fresh(to));
    // SAFETY: the blocks are ours, distinct, and that long.
    unsafe { copy_bytes(Extent::new(from.address(), size), to.address(), is_fresh) };
    is_fresh
}

/// Pages of zeroes are left out where `to` has zeroes already, as it does if it `is_fresh`. So
/// capacity that was never used stays untouched.
///
/// # Safety
/// Both stretches are the caller's, and do not overlap.
unsafe fn copy_bytes(from: Extent, to: usize, is_fresh: bool) {
    const STEP: usize = 4 * KIB;
    static ZEROES: [u8; STEP] = [0; _];
    // SAFETY: as the caller promises.
    unsafe {
        let is_zero =
            |address| libc::memcmp(memory::pointer(address), ZEROES.as_ptr().cast(), STEP) == 0;
        let is_spared =
            |&offset: &usize| is_zero(from.start + offset) && (is_fresh || is_zero(to + offset));
        let mut done = 0;
        for gap in (0..from.len / STEP * STEP).step_by(STEP).filter(is_spared).chain([from.len]) {
            if gap > done {
                memory::pointer::<u8>(to + done)
                    .copy_from_nonoverlapping(memory::pointer(from.start + done), gap - done);
            }
            done = gap + STEP;
        }
    }
}
