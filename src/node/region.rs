//! A region: 16 GiB of aligned addresses, in which all metadata follows from an address by
//! arithmetic.
//!
//! ```text
//! 0        2 MiB    512 MiB       1 GiB                                16 GiB
//! | Region | tags   | span tables | frames                             |
//! ```
//!
//! Nothing is reserved, since a reservation counts against `ulimit -v` and `mlockall`. A region
//! lies far from where the kernel puts mappings, and each part is mapped when it is needed, by a
//! call that replaces nothing. A frame that someone else has mapped meanwhile is left out.

use crate::node::permanent::{self, Link};
use crate::node::settings::settings;
use crate::node::{Arena, Run, budget};
use crate::policy::class::Class;
use crate::policy::page_map::{Fit, Frame, PageMap};
use crate::policy::units::{FRAME, GIB, KIB, MIB, PAGE, PAGES_PER_FRAME, PREAMBLE, Pages, REGION};
use crate::sys::call::Errno;
use crate::sys::lock::{Guard, Lock};
use crate::sys::memory::{self, Advice, Extent, Source};
use crate::sys::thread;
use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU8, AtomicU16, AtomicUsize};

/// Metadata is mapped in multiples of the largest page size that kernels use.
const GRAIN: usize = 64 * KIB;

const TAGS: usize = 2 * MIB;
const SPAN_TABLES: usize = 512 * MIB;

/// The addresses set aside for the spans of one frame. Only the sheets in use are resident.
pub const SPAN_TABLE: usize = GRAIN;

/// A part of a span table, with one cache line for each page of the frame.
pub const SHEET: usize = 64 * PAGES_PER_FRAME;

/// What a page of a span says about its blocks. It is written before they are handed out, and
/// stays as it is until all are back.
#[repr(C, align(4))]
pub struct Tag {
    pub class: AtomicU8,
    /// How many pages earlier the span starts.
    pub offset: AtomicU8,
    /// The number of the shard that owns the span.
    pub owner: AtomicU16,
}

impl Tag {
    /// The class of the span's blocks.
    #[inline(always)]
    pub fn class(&self) -> Option<Class> {
        Class::from_index(self.class.load(Relaxed).into())
    }

    /// The tag of the page at `address`.
    ///
    /// # Safety
    /// The address is in a run.
    #[inline(always)]
    pub unsafe fn of(address: usize) -> &'static Self {
        let first = (address & !(REGION - 1)) + (TAGS - PREAMBLE / PAGE * size_of::<Self>());
        // SAFETY: tags are mapped before their frames and never unmapped, and zeroes are valid.
        unsafe { &*memory::pointer(first + address % REGION / PAGE * size_of::<Self>()) }
    }
}

/// Counts of a region's pages. They change under its lock and can be read without it.
#[repr(align(128))]
pub struct Totals {
    pub resident: AtomicUsize,
    pub idle: AtomicUsize,
    pub stock: AtomicUsize,
    pub longest_idle: AtomicUsize,
}

/// The header of a region.
#[repr(C)]
pub struct Region {
    pub arena: &'static Arena,
    pub next: Link<Region>,
    /// How many frames have their tags and span tables mapped.
    described: AtomicUsize,
    tags_mapped: AtomicUsize,
    pub totals: Totals,
    pub map: Lock<PageMap>,
}

const HEADER: usize = size_of::<Region>().next_multiple_of(GRAIN);
const _: () = assert!(HEADER <= TAGS);

/// Where to look for room, and how many places to try in each stretch. The first is for 47-bit
/// address spaces, the second for 39-bit ones and the third for valgrind.
const TERRITORIES: [(Range<usize>, usize); 3] =
    [(16384 * GIB..65536 * GIB, 16), (64 * GIB..256 * GIB, 12), (16 * GIB..64 * GIB, 3)];

impl Region {
    /// Makes a region with no frame mapped.
    pub fn new(arena: &'static Arena) -> Option<&'static Self> {
        static TRIED: AtomicUsize = AtomicUsize::new(0);
        permanent::wait_for_fork();
        let seed = thread::process_seed();
        let far = TERRITORIES.into_iter().flat_map(|(stretch, tries)| {
            let next = move |_| {
                stretch.start
                    + (seed + TRIED.fetch_add(1, Relaxed)) % (stretch.len() / REGION) * REGION
            };
            (0..tries).map(next)
        });
        let anywhere = core::iter::once_with(|| memory::vacant(2 * REGION)).flatten();
        let mut bases = far.chain(anywhere.map(|room| room.start.next_multiple_of(REGION)));
        let base = bases.find(|&base| map_metadata(Extent::new(base, HEADER), arena).is_ok())?;
        let region = memory::pointer::<Self>(base);
        // SAFETY: the header is newly mapped and never unmapped. Zeroes are valid for every field
        // but the one written here.
        unsafe {
            (&raw mut (*region).arena).write(arena);
            Some(&*region)
        }
    }

    /// The region that holds `address`.
    ///
    /// # Safety
    /// There is one.
    #[inline(always)]
    pub unsafe fn of(address: usize) -> &'static Self {
        // SAFETY: a region starts with its header, which is never unmapped.
        unsafe { &*memory::pointer(address & !(REGION - 1)) }
    }

    #[inline]
    fn base(&self) -> usize {
        core::ptr::from_ref(self).addr()
    }

    /// The number, in its region, of the page at `address`.
    #[inline]
    pub fn page_number(address: usize) -> usize {
        (address % REGION - PREAMBLE) / PAGE
    }

    #[inline]
    pub fn extent(&self, pages: &Range<usize>) -> Extent {
        Extent::new(self.base() + PREAMBLE + pages.start * PAGE, pages.len() * PAGE)
    }

    /// The address of the cache line that the page at `address` has in its span table's first sheet.
    #[inline]
    pub fn span_line(address: usize) -> usize {
        let page = Self::page_number(address);
        let table = (address & !(REGION - 1)) + SPAN_TABLES + page / PAGES_PER_FRAME * SPAN_TABLE;
        table + page % PAGES_PER_FRAME * (SHEET / PAGES_PER_FRAME)
    }

    pub fn span_tables(&self, frames: &Range<usize>) -> Extent {
        Extent::new(
            self.base() + SPAN_TABLES + frames.start * SPAN_TABLE,
            frames.len() * SPAN_TABLE,
        )
    }

    /// Maps the metadata of the first `frames` frames. The caller holds the arena's mapping lock.
    pub fn describe(&self, frames: usize) -> Result<(), Errno> {
        let (described, tags_mapped) =
            (self.described.load(Relaxed), self.tags_mapped.load(Relaxed));
        let tags = (frames * (FRAME / PAGE) * size_of::<Tag>()).next_multiple_of(GRAIN);
        if tags > tags_mapped {
            map_metadata(
                Extent::new(self.base() + TAGS + tags_mapped, tags - tags_mapped),
                self.arena,
            )?;
            self.tags_mapped.store(tags, Relaxed);
        }
        if frames > described {
            map_metadata(self.span_tables(&(described..frames)), self.arena)?;
            self.described.store(frames, Relaxed);
        }
        Ok(())
    }

    #[inline]
    pub fn lock(&'static self) -> Locked {
        Locked { region: self, map: self.map.lock() }
    }
}

fn map_metadata(extent: Extent, arena: &Arena) -> Result<(), Errno> {
    memory::map_at(extent, Source::Lazy)?;
    settings().plan.place(extent, arena.site);
    // Metadata is sparse, and a system that always uses huge pages would fill it in.
    let _ = memory::advise(extent, Advice::SmallPages);
    Ok(())
}

fn charge_sheets(frame: &mut Frame, sheets: u8) {
    if sheets > frame.sheets {
        budget::charge_anyway(usize::from(sheets - frame.sheets) * SHEET);
        frame.sheets = sheets;
    }
}

/// A region's page map, under its lock.
pub struct Locked {
    region: &'static Region,
    pub map: Guard<'static, PageMap>,
}

impl Locked {
    /// Changes frames as [`PageMap::edit`] does, and keeps the totals in step.
    #[inline]
    pub fn edit(&mut self, pages: &Range<usize>, mut change: impl FnMut(&mut Frame, u64)) {
        let totals = &self.region.totals;
        let words = |frame: &Frame| [frame.resident, frame.idle(), frame.stock()];
        self.map.edit(pages, |frame, mask| {
            let before = words(frame);
            change(frame, mask);
            let counts = [&totals.resident, &totals.idle, &totals.stock];
            for ((count, before), after) in counts.into_iter().zip(before).zip(words(frame)) {
                if before != after {
                    let total = count.load(Relaxed) + after.count_ones() as usize
                        - before.count_ones() as usize;
                    count.store(total, Relaxed);
                }
            }
        });
        totals.longest_idle.store(self.map.longest(Fit::Resident), Relaxed);
    }

    /// Notes that `pages`, which are in use, now hold a span that needs so many `sheets`.
    pub fn use_sheets(&mut self, pages: &Range<usize>, sheets: u8) {
        self.edit(pages, |frame, _| charge_sheets(frame, sheets));
    }

    /// Takes free `pages` as they are, for a span that needs so many `sheets` or for anything else.
    #[inline]
    pub fn take(&mut self, pages: &Range<usize>, sheets: u8) -> Run {
        debug_assert!(self.map.accepts(Fit::Any, pages));
        self.edit(pages, |frame, mask| {
            frame.free &= !mask;
            frame.reserved &= !mask;
            charge_sheets(frame, sheets);
        });
        // SAFETY: the pages were free, and are now marked as in use.
        unsafe { Run::from_parts(self.region.extent(pages).start, Pages(pages.len())) }
    }
}
