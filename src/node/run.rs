//! A run of pages.

use crate::node::region::Region;
use crate::policy::units::{PAGE, Pages};
use crate::sys::memory::Extent;
use core::ops::Range;

/// Pages in a row, in one region. Whoever has the value owns them, so it is not `Copy`.
#[derive(Debug)]
#[must_use]
pub struct Run {
    start: usize,
    pages: Pages,
}

impl Run {
    /// Takes ownership of pages.
    ///
    /// # Safety
    /// They lie in a region, are in use there, and have no other owner.
    #[inline]
    pub unsafe fn from_parts(start: usize, pages: Pages) -> Self {
        debug_assert!(start.is_multiple_of(PAGE) && pages.0 > 0);
        Self { start, pages }
    }

    /// Hands the pages to the program.
    #[inline]
    pub fn into_address(self) -> usize {
        self.start
    }

    #[inline]
    pub fn pages(&self) -> Pages {
        self.pages
    }

    #[inline]
    pub fn extent(&self) -> Extent {
        Extent::new(self.start, self.pages.bytes())
    }

    #[inline]
    pub fn region(&self) -> &'static Region {
        // SAFETY: a run lies in a region.
        unsafe { Region::of(self.start) }
    }

    /// The numbers of its pages in the region's map.
    #[inline]
    pub fn range(&self) -> Range<usize> {
        let first = Region::page_number(self.start);
        first..first + self.pages.0
    }

    /// Shortens the run to `pages`, and returns the rest if there is any.
    pub fn split_off(&mut self, pages: Pages) -> Option<Self> {
        let rest = Pages(self.pages.0.checked_sub(pages.0).filter(|&rest| rest > 0)?);
        self.pages = pages;
        Some(Self { start: self.start + pages.bytes(), pages: rest })
    }

    /// Cuts the run into what precedes `pages`, those pages, and what follows them.
    pub fn isolate(mut self, pages: &Range<usize>) -> (Option<Self>, Self, Option<Self>) {
        let (first, start) = (self.range().start, self.start);
        debug_assert!(first <= pages.start && !pages.is_empty());
        let after = self.split_off(Pages(pages.end - first));
        let before = Pages(pages.start - first);
        let middle = Self { start: start + before.bytes(), pages: Pages(self.pages.0 - before.0) };
        ((before.0 > 0).then_some(Self { start, pages: before }), middle, after)
    }

    /// Adds the run that follows this one.
    pub fn append(&mut self, next: Self) {
        debug_assert_eq!(self.extent().end(), next.start);
        self.pages.0 += next.pages.0;
    }
}
