//! Spare spans: empty ones that a shard keeps for its next, of whatever class.
//!
//! They save its thread the region's lock, which all threads share, and their pages are likely to
//! be in that thread's caches still. Anyone may free them, under the shard's lock.

use crate::node::Run;
use crate::node::span::{Span, SpanList, sheets};
use crate::policy::class::{Class, SPAN_PAGES_MAX};

/// A list of empty spans for each length.
pub struct Spares {
    by_length: [SpanList; SPAN_PAGES_MAX + 1],
    bytes: usize,
}

impl Spares {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// # Safety
    /// The span is empty and on no list.
    #[inline]
    pub unsafe fn keep(&mut self, span: &'static Span) {
        let pages = span.class().span_pages();
        self.by_length[pages.0].push(span);
        self.bytes += pages.bytes();
    }

    fn take_newest(&mut self, pages: usize) -> Option<&'static Span> {
        let span = self.by_length[pages].last()?;
        self.by_length[pages].remove(span);
        self.bytes -= span.class().span_pages().bytes();
        Some(span)
    }

    /// Takes the newest span that is as long as those of `class`, and makes it one of them.
    #[inline]
    pub fn reuse(&mut self, class: Class, owner: u16) -> Option<&'static Span> {
        let span = self.take_newest(class.span_pages().0)?;
        let before = span.class();
        if before == class {
            return Some(span);
        }
        // SAFETY: the span is empty, and has just left its list.
        let run = unsafe { span.dissolve() };
        if sheets(class) > sheets(before) {
            run.region().lock().use_sheets(&run.range(), sheets(class));
        }
        Some(Span::new(run, class, owner))
    }

    /// Ends one of the spans.
    pub fn dissolve_one(&mut self) -> Option<Run> {
        let span = (1..=SPAN_PAGES_MAX).find_map(|pages| self.take_newest(pages))?;
        // SAFETY: the span is empty, and has just left its list.
        Some(unsafe { span.dissolve() })
    }
}
