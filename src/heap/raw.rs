//! Blocks that are freed by their address alone, for `libnumaheap.so`. This is no part of the API.
//!
//! A small block's class is in the tag of its page already. A large block gets a tag here, which
//! says that it is large and how long it is, so Rust's allocations pay nothing for this. A direct mapping has
//! no tag and may lie anywhere, but its address is one of the few that [`may_be_large`].
//!
//! As on glibc, the process ends with a line at a pointer that is no block's, and at a block that is
//! freed twice in a row.

use super::on_node;
use crate::options::Config;
use crate::pages::direct::Direct;
use crate::pages::region::{Region, Tag};
use crate::policy::class::{Class, TINY_MAX};
use crate::policy::units::{CHUNK_MAX, KIB, PAGE, REGION, SMALL_MAX};
use crate::spans::Block;
use crate::supply::{large, small};
use crate::sys::memory::pointer;
use crate::sys::stderr;
use core::alloc::Layout;
use core::ptr::null_mut;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub use super::watch_forks;
pub use crate::process::settings::keep_free_memory;

/// The alignment of `max_align_t`, which every block has.
pub const ALIGN: usize = 16;

/// An alignment that makes a block of any size large, and keeps it out of the chunk slots.
const OVERALIGNED: usize = 2 * PAGE;

/// In a tag, in place of a class. The other two fields then hold the run's length in pages.
const LARGE: u8 = u8::MAX;

/// In a tag, in place of that, once the block has been freed.
const FREED: u8 = LARGE - 1;

const _: () = assert!(Class::COUNT <= FREED as usize && REGION / PAGE < 1 << 24);

/// Only the variables can configure a C program's heap.
const CONFIG: &Config = &Config::new();

/// What the address of a block says about it.
#[derive(Clone, Copy)]
enum Kind {
    Small(Class),
    /// With a layout that leads the heap to the same run or direct mapping as the original one.
    Large(Layout),
}

/// True of null, of every run and of every direct mapping, which the kernel puts on a page of its own.
#[inline(always)]
fn may_be_large(address: usize) -> bool {
    address.is_multiple_of(4 * KIB)
}

impl Kind {
    /// # Safety
    /// Any block at this address is the caller's.
    #[inline(always)]
    unsafe fn of(block: usize) -> Self {
        let large = |size, is_plain| {
            let align = if is_plain { ALIGN } else { OVERALIGNED };
            // SAFETY: neither a block's size nor these alignments are near the limits of a layout.
            Self::Large(unsafe { Layout::from_size_align_unchecked(size, align) })
        };
        // SAFETY: as the caller promises.
        if let Some(direct) = may_be_large(block).then(|| unsafe { Direct::at(block) }).flatten() {
            return large(direct.extent().len, direct.extent().len > CHUNK_MAX);
        }
        let tag = tag_of(block).unwrap_or_else(|| stderr::invalid_pointer(block));
        small_class(block, tag).map(Self::Small).unwrap_or_else(|| match tag.class.load(Relaxed) {
            LARGE if block.is_multiple_of(PAGE) => {
                let pages = usize::from(tag.offset.load(Relaxed)) << 16
                    | usize::from(tag.owner.load(Relaxed));
                large(pages * PAGE, pages * PAGE > SMALL_MAX)
            }
            FREED if block.is_multiple_of(PAGE) => stderr::double_free(block),
            _ => stderr::invalid_pointer(block),
        })
    }

    #[inline(always)]
    fn size(self) -> usize {
        match self {
            Self::Small(class) => class.size(),
            Self::Large(layout) => layout.size(),
        }
    }
}

/// The tag of the page at `address`, unless that lies in no region.
#[inline(always)]
fn tag_of(address: usize) -> Option<&'static Tag> {
    // SAFETY: a program can have an address in a region only from a block there. Where it has made one
    // up, the read faults at worst.
    Region::holds(address).then(|| unsafe { Tag::of(address) })
}

/// The class of the small block that starts at `address`, if its tag allows for one.
#[inline(always)]
fn small_class(address: usize, tag: &Tag) -> Option<Class> {
    /// An offset is a multiple of a size just if its product with this is less than this. It is zero
    /// for what is no class.
    static DIVISORS: [u64; 256] = {
        let (mut table, mut index) = ([0; _], 0);
        while let Some(class) = Class::from_index(index) {
            table[index] = u64::MAX / class.size() as u64 + 1;
            index += 1;
        }
        table
    };
    let index = usize::from(tag.class.load(Relaxed));
    let offset = usize::from(tag.offset.load(Relaxed)) * PAGE + address % PAGE;
    // SAFETY: only a class has a divisor.
    ((offset as u64).wrapping_mul(DIVISORS[index]) < DIVISORS[index])
        .then(|| unsafe { Class::from_index(index).unwrap_unchecked() })
}

/// Marks a large block as freed, or says again that it is not.
fn mark(block: usize, state: u8) {
    // SAFETY: the block is the caller's.
    if unsafe { Direct::at(block) }.is_none() {
        tag_of(block).inspect(|tag| tag.class.store(state, Relaxed));
    }
}

/// Gives a large block its tag.
///
/// # Safety
/// The block is null, or has just been allocated or resized with `layout`.
#[inline(always)]
unsafe fn tagged(block: *mut u8, layout: Layout) -> *mut u8 {
    // SAFETY: the block is the caller's.
    let is_run = || large::is_chunk(layout) || unsafe { Direct::at(block.addr()) }.is_none();
    if Class::of(layout).is_none() && !block.is_null() && is_run() {
        // SAFETY: a large block that is no direct mapping is a run, whose tags nobody else uses.
        let (tag, pages) = (unsafe { Tag::of(block.addr()) }, large::pages_for(layout.size()).0);
        tag.class.store(LARGE, Relaxed);
        tag.offset.store((pages >> 16) as u8, Relaxed);
        tag.owner.store(pages as u16, Relaxed);
    }
    block
}

/// The layout of a request, unless it is impossible. An empty block is a block like any other.
#[inline(always)]
fn layout_for(size: usize, align: usize) -> Option<Layout> {
    Layout::from_size_align(size.max(1), align.max(ALIGN)).ok()
}

/// Allocates a block, or returns what `otherwise` makes of the failure. Having that as an argument
/// leaves a hit with nothing to do afterwards, and so with no stack huge page.
#[inline(always)]
pub fn allocate_or(size: usize, otherwise: impl FnOnce(usize) -> *mut u8) -> *mut u8 {
    #[inline(never)]
    fn beyond_tiny(size: usize, otherwise: impl FnOnce(usize) -> *mut u8) -> *mut u8 {
        let block = allocate(size, ALIGN);
        if block.is_null() { otherwise(size) } else { block }
    }

    #[cold]
    #[inline(never)]
    unsafe fn missed(
        size: usize,
        class: Class,
        otherwise: impl FnOnce(usize) -> *mut u8,
    ) -> *mut u8 {
        // SAFETY: `take` has just failed for this class.
        let block = unsafe {
            match early_stand_in(class) {
                Some(stand_in) => {
                    small::withdraw(class);
                    super::allocate_small(stand_in, CONFIG)
                }
                None => super::refill(class, CONFIG),
            }
        };
        if block.is_null() { otherwise(size) } else { block }
    }

    let Some(class) = tiny_class(size) else { return beyond_tiny(size, otherwise) };
    // SAFETY: a miss is followed by its refill.
    unsafe {
        match small::take(class) {
            Some(block) => pointer(block.into_address()),
            None => missed(size, class, otherwise),
        }
    }
}

/// A class to serve a miss of a tiny one, if the process has only just begun.
///
/// Each class in use costs a page fault or more, and those are most of what the heap adds to a short
/// program. So its first blocks share a few classes. Their tags say which, and nobody else has to know.
fn early_stand_in(class: Class) -> Option<Class> {
    /// The bitmap of smaller blocks takes more pages.
    const SMALLEST: usize = 64;
    /// What is left of the allowance for rounding up. Threads that race only stretch it a little.
    static SPARE: AtomicUsize = AtomicUsize::new(16 * KIB);

    let size = class.size().next_power_of_two().max(SMALLEST);
    let waste = Some(size - class.size()).filter(|&waste| waste > 0)?;
    let spare = Some(SPARE.load(Relaxed)).filter(|&spare| spare > 0)?;
    SPARE.store(spare.saturating_sub(waste), Relaxed);
    tiny_class(size)
}

/// The class of a block of up to [`TINY_MAX`], an empty one included, in a single look-up.
#[inline(always)]
fn tiny_class(size: usize) -> Option<Class> {
    const fn class(units: usize) -> Class {
        match Layout::from_size_align(units * ALIGN, ALIGN) {
            Ok(layout) => Class::of(layout).unwrap(),
            Err(_) => unreachable!(),
        }
    }
    const BY_UNITS: [Class; TINY_MAX / ALIGN + 1] = {
        let (mut table, mut units) = ([class(1); _], 1);
        while units < table.len() {
            table[units] = class(units);
            units += 1;
        }
        table
    };
    #[expect(clippy::manual_div_ceil, reason = "that takes more instructions")]
    (size <= TINY_MAX).then(|| BY_UNITS[(size + ALIGN - 1) / ALIGN])
}

/// Allocates a block, or returns null. `align` is a power of two.
#[inline(always)]
pub fn allocate(size: usize, align: usize) -> *mut u8 {
    allocate_by(size, align, |layout| super::allocate(layout, CONFIG))
}

#[inline(always)]
fn allocate_by(size: usize, align: usize, source: impl FnOnce(Layout) -> *mut u8) -> *mut u8 {
    // SAFETY: it has just been allocated.
    layout_for(size, align).map_or(null_mut(), |layout| unsafe { tagged(source(layout), layout) })
}

/// Allocates a block of zeroes, or returns null.
#[inline(always)]
pub fn allocate_zeroed(size: usize) -> *mut u8 {
    if size > TINY_MAX {
        return allocate_by(size, ALIGN, |layout| super::allocate_zeroed(layout, CONFIG));
    }
    let block = allocate_or(size, |_| null_mut());
    if !block.is_null() {
        // SAFETY: the block is new, and this long.
        unsafe { block.write_bytes(0, size) };
    }
    block
}

/// Allocates a block on a node that `OnNode` accepts, or returns null. `align` is a power of two.
pub fn allocate_on(node: u32, size: usize, align: usize) -> *mut u8 {
    allocate_by(size, align, |layout| on_node::allocate(node, layout, false))
}

/// Frees a block.
///
/// # Safety
/// It is null, or came from this module and is not used again.
#[inline(always)]
pub unsafe fn free(block: *mut u8) {
    #[inline(never)]
    unsafe fn free_any(block: usize) {
        // SAFETY: as the caller promises.
        unsafe {
            match Kind::of(block) {
                Kind::Small(class) => super::free_small(Block::from_address(block), class),
                Kind::Large(layout) => {
                    mark(block, FREED);
                    if !large::put(block, layout) {
                        super::free_run(block, layout);
                    }
                }
            }
        }
    }

    let address = block.addr();
    let class = (!may_be_large(address)).then(|| small_class(address, tag_of(address)?)).flatten();
    // SAFETY: as the caller promises.
    unsafe {
        match class {
            Some(class) => super::free_small(Block::from_address(address), class),
            None if address != 0 => free_any(address),
            None => {}
        }
    }
}

/// Takes what the caller says of a block that it is about to free. Only checked mode looks at it:
/// `free` must read the tag anyway, for the block's owner.
#[inline(always)]
pub fn confirm(_block: *mut u8, _size: usize, _align: Option<usize>) {}

/// How many bytes of a block may be used.
///
/// # Safety
/// It came from this module and is in use.
#[inline]
pub unsafe fn usable_size(block: *mut u8) -> usize {
    // SAFETY: as the caller promises.
    unsafe { Kind::of(block.addr()) }.size()
}

/// Resizes a block, keeping no more than the usual alignment. After null it is as it was.
///
/// # Safety
/// It came from this module and is in use.
#[inline]
pub unsafe fn reallocate(block: *mut u8, size: usize) -> *mut u8 {
    let Some(new) = layout_for(size, ALIGN) else {
        return null_mut();
    };
    // SAFETY: as the caller promises. The copy is between two blocks at least that long.
    unsafe {
        let kind = Kind::of(block.addr());
        // Programs count on being able to shrink a block, however short memory is.
        let unmoved = || if size <= kind.size() { block } else { null_mut() };
        let moved = match (kind, Class::of(new)) {
            // A move that frees less than half of the block is not worth its copy.
            (Kind::Small(class), Some(to))
                if (to.size()..2 * to.size()).contains(&class.size()) =>
            {
                return block;
            }
            (Kind::Small(_), None) => tagged(super::outgrow(new, CONFIG), new),
            (Kind::Large(old), None) if old.align() == ALIGN => {
                mark(block.addr(), FREED);
                let resized = tagged(super::resize_large(block.addr(), old, new, CONFIG), new);
                if resized.is_null() {
                    mark(block.addr(), LARGE);
                    return unmoved();
                }
                return resized;
            }
            _ => allocate_or(size, |_| null_mut()),
        };
        if moved.is_null() {
            return unmoved();
        }
        moved.copy_from_nonoverlapping(block, kind.size().min(size));
        free(block);
        moved
    }
}
