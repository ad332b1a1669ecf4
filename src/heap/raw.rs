//! Blocks that are freed by their address alone, for `libnumaheap.so`. This is no part of the API.
//!
//! A small block's class is in the tag of its page already. A large block gets a tag here, which
//! says that it is large and how long it is, so Rust's allocations pay nothing for this. A direct mapping has
//! no tag, and its [`Zone`] gives it away.
//!
//! As on glibc, the process ends with a line at a pointer that is no block's, and at a block that is
//! freed twice in a row.

use super::on_node;
use crate::cache::meter;
use crate::options::Config;
use crate::pages::direct::Direct;
use crate::pages::tag::Tag;
use crate::pages::zone::Zone;
use crate::policy::class::{Class, TINY_MAX};
use crate::policy::units::{CHUNK_MAX, KIB, PAGE, REGION, SMALL_MAX};
use crate::spans::Block;
use crate::supply::{large, small};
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
        if let Some(direct) = unsafe { Direct::at(block) } {
            return large(direct.extent().len, direct.extent().len > CHUNK_MAX);
        }
        let tag = tag_of(block).unwrap_or_else(|| stderr::invalid_pointer(block));
        small_class(block, tag).map(Self::Small).unwrap_or_else(|| match tag.class {
            LARGE if block.is_multiple_of(PAGE) => {
                let pages = usize::from(tag.offset) << 16 | usize::from(tag.owner);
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
fn tag_of(address: usize) -> Option<Tag> {
    // SAFETY: a program can have an address in a region only from a block there. Where it has made one
    // up, the read faults at worst.
    (Zone::of(address).flags() & Zone::REGION != 0).then(|| unsafe { Tag::of(address) })
}

/// The class of the small block that starts at `address`, if its tag allows for one.
#[inline(always)]
fn small_class(address: usize, tag: Tag) -> Option<Class> {
    let offset = usize::from(tag.offset) * PAGE + address % PAGE;
    tag.class()
        .filter(|class| ((offset * class.reciprocal() as usize) >> 32) * class.size() == offset)
}

/// A small block that a few instructions could vouch for.
struct Plain {
    class: Class,
    size: usize,
    shard: u16,
}

impl Plain {
    /// It passes over spans of several pages, and zones that have had a direct mapping.
    ///
    /// # Safety
    /// As for [`Kind::of`].
    #[inline(always)]
    unsafe fn at(address: usize) -> Option<Self> {
        /// Divisors and sizes. An offset in a page is a multiple of a size just if its product with the
        /// divisor is less than the divisor, which is zero for what is to be passed over.
        static SHAPES: [(u32, u32); 256] = {
            let (mut shapes, mut index) = ([(0, 0); _], 0);
            while let Some(class) = Class::from_index(index) {
                if class.span_pages().0 == 1 {
                    shapes[index] = (u32::MAX / class.size() as u32 + 1, class.size() as u32);
                }
                index += 1;
            }
            shapes
        };
        // SAFETY: as in `tag_of`.
        let tag =
            (Zone::of(address).flags() == Zone::REGION).then(|| unsafe { Tag::of(address) })?;
        let (divisor, size) = SHAPES[usize::from(tag.class)];
        (((address % PAGE) as u32).wrapping_mul(divisor) < divisor).then(|| Self {
            // SAFETY: only a class has a divisor.
            class: unsafe { tag.class().unwrap_unchecked() },
            size: size as usize,
            shard: tag.owner,
        })
    }

    /// # Safety
    /// This is the block at `address`, which is not used again.
    #[inline(always)]
    unsafe fn free(self, address: usize) {
        meter::freed(self.size);
        // SAFETY: as the caller promises.
        unsafe { super::free_small_of(Block::from_address(address), self.class, self.shard) }
    }
}

/// Marks a large block as freed, or says again that it is not.
fn mark(block: usize, state: u8) {
    // SAFETY: the block is the caller's.
    if unsafe { Direct::at(block) }.is_none() {
        // SAFETY: so is its run, as it is no direct mapping.
        unsafe { Tag { class: state, ..Tag::of(block) }.put_on(block) };
    }
}

/// Counts a new block, and gives a large one its tag.
///
/// # Safety
/// The block is null, or has just been allocated or resized with `layout`.
#[inline(always)]
unsafe fn entered(block: *mut u8, layout: Layout) -> *mut u8 {
    // SAFETY: the block is the caller's.
    let direct = || (!large::is_chunk(layout)).then(|| unsafe { Direct::at(block.addr()) })?;
    let tag_run = || {
        let pages = large::pages_for(layout.size());
        let tag = Tag { class: LARGE, offset: (pages.0 >> 16) as u8, owner: pages.0 as u16 };
        // SAFETY: a large block that is no direct mapping is a run, whose tags nobody else uses.
        unsafe { tag.put_on(block.addr()) };
        pages.bytes()
    };
    let size = match Class::of(layout) {
        _ if block.is_null() => return block,
        // SAFETY: the block is small, and may be of a larger class than it asked for.
        Some(_) => unsafe { Tag::of(block.addr()) }.class().map_or(0, Class::size),
        None => direct().map_or_else(tag_run, |direct| direct.extent().len),
    };
    meter::allocated(block, size)
}

/// The layout of a request, unless it is impossible. An empty block is a block like any other.
#[inline(always)]
fn layout_for(size: usize, align: usize) -> Option<Layout> {
    Layout::from_size_align(size.max(1), align.max(ALIGN)).ok()
}

/// Allocates a block, or returns what `otherwise` makes of the failure. Having that as an argument
/// leaves a hit with nothing to do afterwards, and so with no stack frame.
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
        let stand_in = early_stand_in(class);
        // SAFETY: `take` has just failed for this class.
        let block = unsafe {
            match stand_in {
                Some(stand_in) => {
                    small::withdraw(class);
                    super::allocate_small(stand_in, CONFIG)
                }
                None => super::refill(class, CONFIG),
            }
        };
        meter::allocated(block, stand_in.unwrap_or(class).size());
        if block.is_null() { otherwise(size) } else { block }
    }

    let Some((class, usable)) = tiny_class(size) else { return beyond_tiny(size, otherwise) };
    // SAFETY: a miss is followed by its refill.
    unsafe {
        match small::take(class) {
            Some(block) => meter::hit(block.into_address(), usable),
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
    tiny_class(size).map(|(class, _)| class)
}

/// The class and usable size of a block of up to [`TINY_MAX`], an empty one included, in one look-up.
#[inline(always)]
fn tiny_class(size: usize) -> Option<(Class, usize)> {
    const fn entry(units: usize) -> (Class, u16) {
        let Ok(layout) = Layout::from_size_align(units * ALIGN, ALIGN) else { unreachable!() };
        let class = Class::of(layout).unwrap();
        (class, class.size() as u16)
    }
    const BY_UNITS: [(Class, u16); TINY_MAX / ALIGN + 1] = {
        let (mut table, mut units) = ([entry(1); _], 1);
        while units < table.len() {
            table[units] = entry(units);
            units += 1;
        }
        table
    };
    #[expect(clippy::manual_div_ceil, reason = "that takes more instructions")]
    let (class, usable) = (size <= TINY_MAX).then(|| BY_UNITS[(size + ALIGN - 1) / ALIGN])?;
    Some((class, usable.into()))
}

/// Allocates a block, or returns null. `align` is a power of two.
#[inline(always)]
pub fn allocate(size: usize, align: usize) -> *mut u8 {
    allocate_by(size, align, |layout| super::allocate(layout, CONFIG))
}

#[inline(always)]
fn allocate_by(size: usize, align: usize, source: impl FnOnce(Layout) -> *mut u8) -> *mut u8 {
    // SAFETY: it has just been allocated.
    layout_for(size, align).map_or(null_mut(), |layout| unsafe { entered(source(layout), layout) })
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
    /// This much needs no stack frame.
    #[cold]
    #[inline(never)]
    unsafe fn free_medium(block: usize) {
        let is_in_plain_zone = Zone::of(block).flags() == Zone::REGION;
        // SAFETY: as the caller promises, and as in `tag_of`.
        unsafe {
            match is_in_plain_zone.then(|| small_class(block, Tag::of(block))).flatten() {
                Some(class) => {
                    meter::freed(class.size());
                    super::free_small(Block::from_address(block), class);
                }
                None if block != 0 => free_any(block),
                None => {}
            }
        }
    }

    #[inline(never)]
    unsafe fn free_any(block: usize) {
        // SAFETY: as the caller promises.
        unsafe {
            let kind = Kind::of(block);
            meter::freed(kind.size());
            match kind {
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
    // SAFETY: as the caller promises.
    unsafe {
        match Plain::at(address) {
            Some(plain) => plain.free(address),
            None => free_medium(address),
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
#[inline(always)]
pub unsafe fn reallocate(block: *mut u8, size: usize) -> *mut u8 {
    // SAFETY: as the caller promises.
    unsafe {
        match Plain::at(block.addr()) {
            Some(plain) if suits(plain.size, size) => block,
            Some(plain)
                if (plain.size..TINY_MAX / 5 * 4).contains(&size)
                    && !on_node::must_stay(block.addr()) =>
            {
                grow_tiny(block, plain, size)
            }
            _ => reallocate_any(block, size),
        }
    }
}

/// Whether a small block stays where it is. A move that frees less than half is not worth its copy.
#[inline(always)]
fn suits(usable: usize, size: usize) -> bool {
    size <= usable && usable < 2 * size.max(ALIGN)
}

/// A tiny block that grows is likely to do so again, and gets at least a quarter more than it had.
///
/// # Safety
/// The block is the caller's, is that one, and is shorter than `size`.
#[inline(always)]
unsafe fn grow_tiny(block: *mut u8, plain: Plain, size: usize) -> *mut u8 {
    let moved = allocate_or(size.max(plain.size + plain.size / 4), |_| null_mut());
    if !moved.is_null() {
        // SAFETY: as the caller promises, and the new block is longer.
        unsafe {
            moved.copy_from_nonoverlapping(block, plain.size);
            plain.free(block.addr());
        }
    }
    moved
}

/// # Safety
/// As for [`reallocate`].
#[inline(never)]
unsafe fn reallocate_any(block: *mut u8, size: usize) -> *mut u8 {
    let Some(new) = layout_for(size, ALIGN) else {
        return null_mut();
    };
    // SAFETY: as the caller promises. The copy is between two blocks at least that long.
    unsafe {
        let kind = Kind::of(block.addr());
        // Programs count on being able to shrink a block, however short memory is.
        let unmoved = || if size <= kind.size() { block } else { null_mut() };
        let stays = on_node::must_stay(block.addr());
        let moved = match (kind, Class::of(new)) {
            (Kind::Small(class), Some(_)) if suits(class.size(), size) => return block,
            (Kind::Small(_), None) if !stays => entered(super::outgrow(new, CONFIG), new),
            (Kind::Large(old), None) if old.align() == ALIGN => {
                mark(block.addr(), FREED);
                let resized = entered(super::resize_large(block.addr(), old, new, CONFIG), new);
                if resized.is_null() {
                    mark(block.addr(), LARGE);
                    return unmoved();
                }
                meter::freed(old.size());
                return resized;
            }
            _ if stays => allocate_by(size, ALIGN, |it| on_node::allocate_beside(block.addr(), it)),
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
