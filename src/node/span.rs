//! A span: a run cut into blocks of one class, with a bitmap of the free ones.
//!
//! Nothing is kept in the blocks themselves. Freeing one does not touch it, an overrun cannot
//! corrupt the heap's lists, and blocks go out in address order however they came back.
//!
//! A span has one cache line in each sheet of its frame's span table. The first is its header, and
//! the others hold its bitmap, so spans of fewer blocks leave the later sheets untouched.

use crate::node::Run;
use crate::node::region::{Region, SHEET, Tag};
use crate::policy::class::Class;
use crate::policy::units::PAGE;
use crate::sys::memory;
use core::cell::Cell;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const WORDS_PER_LINE: usize = 8;

/// How many sheets a span of `class` uses.
pub fn sheets(class: Class) -> u8 {
    1 + class.span_blocks().div_ceil(64 * WORDS_PER_LINE) as u8
}

/// The header of a span. Only a thread that holds the owning shard's lock may use it.
#[repr(C)]
pub struct Span {
    start: Cell<usize>,
    /// A bit for each word of the bitmap that has a free block.
    words: Cell<u64>,
    bytes: Cell<u32>,
    size: Cell<u32>,
    reciprocal: Cell<u32>,
    /// How many blocks are not free.
    used: Cell<u32>,
    class: Cell<Class>,
    previous: Cell<Option<&'static Span>>,
    next: Cell<Option<&'static Span>>,
}

const _: () = assert!(size_of::<Span>() <= 8 * WORDS_PER_LINE);

impl Span {
    /// Cuts a run that was taken for a span of `class` into free blocks.
    pub fn new(run: Run, class: Class, owner: u16) -> &'static Self {
        let (extent, blocks) = (run.extent(), class.span_blocks());
        for (offset, page) in (extent.start..extent.end()).step_by(PAGE).enumerate() {
            // SAFETY: the page is in the run.
            let tag = unsafe { Tag::of(page) };
            tag.class.store(class.index() as u8, Relaxed);
            tag.offset.store(offset as u8, Relaxed);
            tag.owner.store(owner, Relaxed);
        }
        let header = memory::pointer::<Self>(Region::span_line(run.into_address()));
        // SAFETY: the line is mapped, and belongs to whoever owns the run's first page.
        let span = unsafe {
            header.write(Self {
                start: extent.start.into(),
                words: (u64::MAX >> (64 - blocks.div_ceil(64))).into(),
                bytes: (extent.len as u32).into(),
                size: (class.size() as u32).into(),
                reciprocal: class.reciprocal().into(),
                used: 0.into(),
                class: class.into(),
                previous: None.into(),
                next: None.into(),
            });
            &*header
        };
        for word in 0..blocks.div_ceil(64) {
            span.word(word).set(u64::MAX >> (64 - (blocks - 64 * word).min(64)));
        }
        span
    }

    /// The span of `block`, given its tag.
    ///
    /// # Safety
    /// The block is small and in use, and the caller holds the lock of its shard.
    #[inline]
    pub unsafe fn of(block: usize, tag: &Tag) -> &'static Self {
        // SAFETY: a span with a block in use has its header in place.
        unsafe { &*memory::pointer(Self::header_of(block, tag)) }
    }

    /// Starts to fetch the header and the first of the bitmap of the span of `block`.
    ///
    /// # Safety
    /// The block is small and in use.
    #[inline]
    pub unsafe fn prefetch(block: usize) {
        // SAFETY: the block is in a span.
        let header = Self::header_of(block, unsafe { Tag::of(block) });
        memory::prefetch(header);
        memory::prefetch(header + SHEET);
    }

    #[inline]
    fn header_of(block: usize, tag: &Tag) -> usize {
        Region::span_line(block - usize::from(tag.offset.load(Relaxed)) * PAGE)
    }

    #[inline]
    fn word(&self, index: usize) -> &Cell<u64> {
        let line = core::ptr::from_ref(self).addr() + (1 + index / WORDS_PER_LINE) * SHEET;
        // SAFETY: the span's lines in every sheet are mapped and its own, and hold any `u64`.
        unsafe { &*memory::pointer(line + index % WORDS_PER_LINE * 8) }
    }

    #[inline]
    pub fn class(&self) -> Class {
        self.class.get()
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.size.get() as usize
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.words.get() == 0
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.used.get() == 0
    }

    /// Moves the lowest free blocks into `entries`, from its end backwards so that a stack pops them
    /// in rising order. Returns how many.
    #[inline]
    pub fn take(&self, entries: &[AtomicUsize]) -> usize {
        let (size, mut words, mut left) = (self.size(), self.words.get(), entries.len());
        while words != 0 && left > 0 {
            let index = words.trailing_zeros() as usize;
            let (first, mut free) = (self.start.get() + 64 * index * size, self.word(index).get());
            while free != 0 && left > 0 {
                left -= 1;
                entries[left].store(first + free.trailing_zeros() as usize * size, Relaxed);
                free &= free - 1;
            }
            self.word(index).set(free);
            words &= words - u64::from(free == 0);
        }
        self.words.set(words);
        self.used.set(self.used.get() + (entries.len() - left) as u32);
        self.check();
        entries.len() - left
    }

    /// Frees the leading `blocks` that lie in this span, and returns how many.
    #[inline]
    pub fn put(&self, blocks: &[AtomicUsize]) -> usize {
        let (start, bytes) = (self.start.get(), self.bytes.get() as usize);
        let (reciprocal, mut words, mut count) =
            (self.reciprocal.get() as usize, self.words.get(), 0);
        for block in blocks {
            let offset = block.load(Relaxed).wrapping_sub(start);
            if offset >= bytes {
                break;
            }
            let number = (offset * reciprocal) >> 32;
            let word = self.word(number / 64);
            debug_assert_eq!(number * self.size(), offset, "not the start of a block");
            debug_assert_eq!(word.get() & 1 << (number % 64), 0, "block freed twice");
            word.set(word.get() | 1 << (number % 64));
            words |= 1_u64.wrapping_shl((number / 64) as u32);
            count += 1;
        }
        self.words.set(words);
        self.used.set(self.used.get() - count as u32);
        self.check();
        count
    }

    /// Ends an empty span.
    ///
    /// # Safety
    /// It is on no list, and is not used again.
    pub unsafe fn dissolve(&self) -> Run {
        debug_assert!(self.is_empty());
        // SAFETY: the span owned these pages, and none of its blocks is in use.
        unsafe { Run::from_parts(self.start.get(), self.class().span_pages()) }
    }

    #[inline]
    fn check(&self) {
        if cfg!(debug_assertions) {
            let (blocks, mut free) = (self.class().span_blocks(), 0);
            for index in 0..blocks.div_ceil(64) {
                assert_eq!(self.words.get() >> index & 1 == 1, self.word(index).get() != 0);
                free += self.word(index).get().count_ones();
            }
            assert_eq!((free + self.used.get()) as usize, blocks);
        }
    }
}

/// The spans of one class that have a free block. New ones join at the back, and so gather more
/// free blocks, or empty altogether, before their turn comes.
#[derive(Default)]
pub struct SpanList {
    first: Option<&'static Span>,
    last: Option<&'static Span>,
}

// SAFETY: a list and its spans are only used under their shard's lock.
unsafe impl Send for SpanList {}

impl SpanList {
    #[inline]
    pub fn first(&self) -> Option<&'static Span> {
        self.first
    }

    #[inline]
    pub fn last(&self) -> Option<&'static Span> {
        self.last
    }

    #[inline]
    pub fn push(&mut self, span: &'static Span) {
        span.previous.set(self.last);
        span.next.set(None);
        match self.last.replace(span) {
            Some(last) => last.next.set(Some(span)),
            None => self.first = Some(span),
        }
    }

    #[inline]
    pub fn remove(&mut self, span: &Span) {
        let (previous, next) = (span.previous.get(), span.next.get());
        match previous {
            Some(previous) => previous.next.set(next),
            None => self.first = next,
        }
        match next {
            Some(next) => next.previous.set(previous),
            None => self.last = previous,
        }
    }
}
