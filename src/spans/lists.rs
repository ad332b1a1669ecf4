//! A shard's spans: which to take blocks from next, and what becomes of one that empties.
//!
//! A *spare* is an empty span that is kept for the next one, of whatever class. That saves the
//! region's lock, which all threads share, and its pages are likely to be in this CPU's caches. One that
//! has spilled to another node is never kept.

use super::block::{Batch, Block};
use super::span::{Place, Span, SpanList, sheets};
use crate::pages::Run;
use crate::policy::bins::SPARE_MAX;
use crate::policy::class::{Class, SPAN_PAGES_MAX};

/// Amounts in bytes.
#[derive(Clone, Copy, Default)]
pub struct Sums {
    /// Blocks that the program or a thread's cache holds.
    pub held: usize,
    pub spare: usize,
    /// What is free in partial spans.
    pub loose: usize,
    /// What spans in use have given back.
    pub hollow: usize,
}

/// All zeroes is empty.
pub struct Lists {
    /// The number of the shard's arena. Spans that have spilled lie in others.
    pub arena: u16,
    partial: [SpanList; Class::COUNT],
    settled: [SpanList; Class::COUNT],
    /// By length.
    spares: [SpanList; SPAN_PAGES_MAX + 1],
    pub sums: Sums,
}

impl Lists {
    /// Takes a span of this shard's off its list, and puts it at the back of another.
    #[inline]
    pub fn shift(&mut self, span: &'static Span, to: Place) {
        let index = span.class().index();
        match span.place.replace(to) {
            Place::Partial => {
                self.partial[index].remove(span);
                self.sums.loose -= span.free_bytes();
            }
            Place::Settled => self.settled[index].remove(span),
            Place::Nowhere | Place::Away => {}
        }
        match to {
            Place::Partial => {
                self.partial[index].push(span);
                self.sums.loose += span.free_bytes();
            }
            Place::Settled => self.settled[index].push(span),
            Place::Nowhere | Place::Away => {}
        }
    }

    pub fn partial(&self, class: Class) -> &SpanList {
        &self.partial[class.index()]
    }

    /// The span of `class` with blocks in use and blocks free that is next in turn.
    #[inline]
    pub fn next(&self, class: Class) -> Option<&'static Span> {
        self.partial(class).first().or_else(|| self.settled[class.index()].first())
    }

    /// Moves blocks of a span of this shard's into `batch`.
    #[inline]
    pub fn take(&mut self, span: &'static Span, batch: &mut Batch) {
        if span.place.get() == Place::Nowhere {
            self.shift(span, Place::Settled);
        }
        let bytes = span.take(batch);
        self.sums.held += bytes;
        self.sums.loose -= if span.place.get() == Place::Partial { bytes } else { 0 };
        self.sums.hollow -= span.hollow.take() as usize;
        if span.is_full() {
            self.shift(span, Place::Nowhere);
        }
    }

    /// Does [`Span::put`] on a span of this shard's.
    #[inline(always)]
    pub fn put(&mut self, span: &'static Span, first: Block, batch: &mut Batch, now: u64) -> usize {
        if matches!(span.place.get(), Place::Nowhere | Place::Settled) {
            self.shift(span, Place::Partial);
        }
        let bytes = span.put(first, batch);
        span.freed_at.set(now as u32);
        self.sums.held -= bytes;
        if span.place.get() == Place::Partial {
            self.sums.loose += bytes;
            self.retire_if_empty(span, now);
        }
        bytes
    }

    #[inline]
    pub fn retire_if_empty(&mut self, span: &'static Span, now: u64) {
        if span.is_empty() {
            self.retire(span, now);
        }
    }

    #[inline(never)]
    fn retire(&mut self, span: &'static Span, now: u64) {
        self.shift(span, Place::Nowhere);
        self.sums.hollow -= span.hollow.take() as usize;
        if self.sums.spare < SPARE_MAX && span.region().account.number == self.arena {
            self.spares[span.class().span_pages().0].push(span);
            self.sums.spare += span.extent().len;
        } else {
            // SAFETY: the span is on no list, and no block of it is left to lead here.
            unsafe { span.dissolve() }.vacate(now);
        }
    }

    /// Hands a span of `other`'s over to this shard, whose number is `owner`.
    pub fn adopt(&mut self, span: &'static Span, other: &mut Self, owner: u16) {
        other.shift(span, Place::Nowhere);
        other.sums.held -= span.used_bytes();
        other.sums.hollow -= span.hollow.take() as usize;
        span.tag_as(owner);
        self.sums.held += span.used_bytes();
    }

    fn take_newest_spare(&mut self, pages: usize) -> Option<&'static Span> {
        let span = self.spares[pages].last()?;
        self.spares[pages].remove(span);
        self.sums.spare -= span.extent().len;
        Some(span)
    }

    /// Takes the newest spare that is as long as spans of `class`, and makes it one of them.
    #[inline]
    pub fn reuse_spare(&mut self, class: Class, owner: u16) -> Option<&'static Span> {
        let span = self.take_newest_spare(class.span_pages().0)?;
        let before = span.class();
        if before == class {
            return Some(span);
        }
        // SAFETY: the span is empty, and has just left its list.
        let run = unsafe { span.dissolve() };
        if sheets(class) > sheets(before) {
            run.use_sheets(sheets(class));
        }
        Some(Span::new(run, false, class, owner))
    }

    /// Ends one of the spares.
    pub fn dissolve_spare(&mut self) -> Option<Run> {
        let span = (1..=SPAN_PAGES_MAX).find_map(|pages| self.take_newest_spare(pages))?;
        // SAFETY: the span is empty, and has just left its list.
        Some(unsafe { span.dissolve() })
    }
}
