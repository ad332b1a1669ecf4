//! Blocks that a helper with a CPU of its own has zeroed ahead of `calloc`.
//!
//! A worker that has had to write a block's zeroes itself orders another of that length, and one that
//! takes a block from the shelf orders the next. That one is made only of idle pages, so a program that
//! keeps its blocks gets untouched ones again. Fresh memory is zero anyway, and makes no orders.

use super::{stock, writers};
use crate::pages::want::{Purpose, Want};
use crate::pages::{Arena, Run, contents};
use crate::policy::backing::Backing;
use crate::policy::band::Band;
use crate::policy::units::{CHUNK_MAX, HUGE_ALIGNED_MIN, PAGE, Pages};
use crate::process::helper_state::HELPER;
use crate::process::huge_pages;
use crate::process::settings::settings;
use crate::sys::lock::Lock;
use crate::sys::{numa, sync};
use core::mem::replace;
use core::ops::Range;

/// A smaller block stays in the CPU's caches, where the worker zeroes it faster than it could fetch it
/// from the helper's. A larger one is aligned, and too much to keep twice.
const SIZES: Range<usize> = CHUNK_MAX + 1..HUGE_ALIGNED_MIN;

/// Enough for a request with two tables, on two threads.
const PLACES: usize = 4;

enum Place {
    Empty,
    Ordered { arena: &'static Arena, pages: Pages, may_grow: bool },
    Ready(Run),
}

pub(super) struct Shelf {
    places: [Place; PLACES],
    /// Which place gives way next, if none is empty.
    turn: usize,
}

pub(super) static SHELF: Lock<Shelf> =
    Lock::new(Shelf { places: [const { Place::Empty }; _], turn: 0 });

impl Place {
    fn block(&self) -> Option<&Run> {
        if let Self::Ready(block) = self { Some(block) } else { None }
    }

    fn release(self) {
        if let Self::Ready(block) = self {
            block.release();
        }
    }
}

fn put(place: Place) {
    let mut shelf = SHELF.lock();
    let empty = shelf.places.iter().position(|place| matches!(place, Place::Empty));
    let index = empty.unwrap_or_else(|| {
        shelf.turn = (shelf.turn + 1) % PLACES;
        shelf.turn
    });
    let before = replace(&mut shelf.places[index], place);
    drop(shelf);
    before.release();
}

fn is_served(want: &Want) -> bool {
    let is_plain = want.is_packed() && want.align == 1;
    want.is_zeroed && is_plain && SIZES.contains(&want.bytes) && stock::is_dedicated()
}

/// Takes the block of `arena` that fits `want` best, unless it is over twice as long.
pub(super) fn take(arena: &'static Arena, want: &Want) -> Option<Run> {
    let is_for_its_own_node = || {
        let want = settings().plan.has_several_nodes().then(|| writers::adapt(arena, want));
        want.is_none_or(|want| !want.is_untouched && !want.is_divided)
    };
    (is_served(want) && is_for_its_own_node()).then_some(())?;
    take_ready(arena, want).or_else(|| {
        // The helper has a head start on any block that it is zeroing, and two at once would share
        // the memory's bandwidth.
        drop(stock::STOCKING.lock());
        take_ready(arena, want)
    })
}

fn take_ready(arena: &'static Arena, want: &Want) -> Option<Run> {
    let mut shelf = SHELF.lock();
    let fits = |block: &&Run| {
        arena.owns(block.region()) && (want.pages.0..=2 * want.pages.0).contains(&block.pages().0)
    };
    let fitting =
        shelf.places.iter_mut().filter_map(|it| Some((it.block().filter(fits)?.pages(), it)));
    let (pages, place) = fitting.min_by_key(|(pages, _)| *pages)?;
    let Place::Ready(mut block) = replace(place, Place::Ordered { arena, pages, may_grow: false })
    else {
        return None;
    };
    drop(shelf);
    block.split_off(want.pages).into_iter().for_each(Run::release);
    HELPER.wake();
    Some(block)
}

/// Notes that a worker has had to write the zeroes of `want`.
pub(super) fn order(arena: &'static Arena, want: &Want) {
    if is_served(want) {
        put(Place::Ordered { arena, pages: want.pages, may_grow: true });
        HELPER.wake();
    }
}

pub fn is_wanted() -> bool {
    stock::is_dedicated()
        && SHELF.lock().places.iter().any(|it| matches!(it, Place::Ordered { .. }))
}

/// Sees to one order, and says whether there was any. Only the helper calls this.
pub fn fill_order() -> bool {
    if !stock::is_dedicated() {
        return false;
    }
    let _stocking = stock::STOCKING.lock();
    let mut shelf = SHELF.lock();
    let order = shelf.places.iter_mut().find(|place| matches!(place, Place::Ordered { .. }));
    let Some(Place::Ordered { arena, pages, may_grow }) =
        order.map(|place| replace(place, Place::Empty))
    else {
        return false;
    };
    drop(shelf);
    // From another node, the zeroes would be of no use to the worker's caches, and a touch would stray.
    let here = || numa::current_cpu_and_node().ok().map(|(_, node)| node);
    if settings().plan.has_several_nodes() && arena.site.node() != here() {
        return true;
    }
    let mut want = Want::new(pages.bytes(), Purpose::Block, Band::NONE);
    want.is_the_helpers = true;
    let fresh = || {
        let grow = || arena.grow(&want, Backing::prefaulted(huge_pages::are_available())).ok();
        (may_grow && stock::has_room(arena, want.bytes, want.bytes)).then(grow)?
    };
    if let Some(taken) = arena.take(&want, |_, _| true).or_else(fresh) {
        if settings().plan.expected(arena.site).is_some() {
            contents::sift(&taken.run);
        }
        contents::clear(&taken.run, Band::NONE, |_, _| true);
        put(Place::Ready(taken.run));
    }
    true
}

/// Frees the blocks, with one that is being zeroed, and drops the orders.
pub(super) fn release() {
    if stock::is_dedicated() {
        let _stocking = stock::STOCKING.lock();
        let places = replace(&mut SHELF.lock().places, [const { Place::Empty }; _]);
        places.into_iter().for_each(Place::release);
    }
}

/// The bytes of the blocks of `arena`. A signal handler may ask while its thread has the shelf.
pub fn bytes_of(arena: &Arena) -> usize {
    let pages = |shelf: &Shelf| {
        let blocks = shelf.places.iter().filter_map(Place::block);
        blocks.filter(|it| arena.owns(it.region())).map(|it| it.pages().0).sum::<usize>()
    };
    let shelf = stock::is_dedicated().then(|| SHELF.lock_unless_held_by(sync::this_thread()));
    shelf.flatten().map_or(0, |shelf| pages(&shelf) * PAGE)
}
