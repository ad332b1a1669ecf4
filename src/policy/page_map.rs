//! The state of every page of a region, as bitmaps, and first-fit search over them.
//!
//! Free pages coalesce by being neighbours in a bitmap, whatever they held and whether or not they
//! are resident. A binary tree of [`Gaps`] over the frames finds the lowest fit. The tree is laid
//! out in order, between the frames, so a small heap touches only the start of the map and has a
//! shallow tree. All zeroes is a valid, empty map.

use super::gaps::{Gaps, mask, runs};
use super::units::{FRAMES_PER_REGION, PAGES_PER_FRAME};
use core::ops::Range;

/// All the pages of a frame.
pub const WHOLE: u64 = u64::MAX;

/// What lies behind a frame's addresses.
#[derive(Clone, Copy, PartialEq, Eq, Debug, Default)]
#[repr(u8)]
pub enum Backing {
    #[default]
    Unmapped = 0,
    /// Not ours to map: somebody else's, or a gap that we keep.
    Barred,
    Small,
    Huge,
    Hugetlb,
}

/// The state of one frame. Each word has a bit for each page.
#[derive(Clone, Copy, Debug, Default)]
pub struct Frame {
    pub free: u64,
    /// Charged to the budget: in use, or free and kept. Other pages are *cold*.
    pub resident: u64,
    /// May hold something other than zeroes. Set when a page is freed.
    pub dirty: u64,
    /// Prefaulted by `reserve` and not used since.
    pub reserved: u64,
    /// When a page was last freed or prefaulted, in milliseconds.
    pub freed_at: u64,
    pub backing: Backing,
    /// Pages were handed out unfaulted, so `resident` may overstate.
    pub unsure: bool,
    /// How many sheets of its span table have been used.
    pub sheets: u8,
}

impl Frame {
    /// Free and resident.
    pub fn idle(&self) -> u64 {
        self.free & self.resident
    }

    /// Idle and never written.
    pub fn stock(&self) -> u64 {
        self.idle() & !self.dirty
    }

    fn is_consistent(&self) -> bool {
        let mapped = !matches!(self.backing, Backing::Unmapped | Backing::Barred);
        (mapped || self.free | self.resident == 0)
            && self.dirty & !self.resident == 0
            && self.reserved & !self.idle() == 0
    }
}

/// Which free pages a search accepts.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Fit {
    Resident,
    Cold,
    Any,
}

impl Fit {
    const ALL: [Self; 3] = [Self::Resident, Self::Cold, Self::Any];

    #[inline]
    pub fn pages(self, frame: &Frame) -> u64 {
        match self {
            Self::Resident => frame.idle(),
            Self::Cold => frame.free & !frame.resident,
            Self::Any => frame.free,
        }
    }
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Entry {
    frame: Frame,
    leaf: [Gaps; 3],
    /// The node whose halves meet between this frame and the next.
    inner: [Gaps; 3],
}

/// The state of a region's pages.
#[repr(C)]
pub struct PageMap {
    /// Frames from here on have never been edited.
    len: usize,
    /// Boundaries between frames of different backing. Each costs the kernel a mapping.
    seams: usize,
    entries: [Entry; FRAMES_PER_REGION.next_power_of_two()],
}

/// The frames that `pages` touch.
#[inline]
pub fn frames_over(pages: &Range<usize>) -> Range<usize> {
    pages.start / PAGES_PER_FRAME..pages.end.div_ceil(PAGES_PER_FRAME)
}

/// The frames that lie wholly within `pages`.
pub fn frames_within(pages: &Range<usize>) -> Range<usize> {
    let first = pages.start.div_ceil(PAGES_PER_FRAME);
    first..first.max(pages.end / PAGES_PER_FRAME)
}

/// The pages of `frames`.
pub fn pages_of(frames: &Range<usize>) -> Range<usize> {
    frames.start * PAGES_PER_FRAME..frames.end * PAGES_PER_FRAME
}

/// Each frame that `pages` touch, with the mask of those pages in it.
#[inline]
pub fn split(pages: &Range<usize>) -> impl Iterator<Item = (usize, u64)> + use<> {
    let (start, end) = (pages.start, pages.end);
    let frames = if start < end { frames_over(pages) } else { 0..0 };
    frames.map(move |index| {
        let first = index * PAGES_PER_FRAME;
        (index, mask(start.saturating_sub(first)..PAGES_PER_FRAME.min(end - first)))
    })
}

impl PageMap {
    #[inline]
    pub fn frame(&self, index: usize) -> &Frame {
        &self.entries[index].frame
    }

    /// The frames that have ever been edited.
    pub fn frames(&self) -> Range<usize> {
        0..self.len
    }

    pub fn seams(&self) -> usize {
        self.seams
    }

    /// Changes each frame that `pages` touch, given the mask of those pages in it.
    #[inline]
    pub fn edit(&mut self, pages: &Range<usize>, mut change: impl FnMut(&mut Frame, u64)) {
        let mut stale = [false; 3];
        for (index, mask) in split(pages) {
            let entry = &mut self.entries[index];
            let before = entry.frame;
            change(&mut entry.frame, mask);
            debug_assert!(entry.frame.is_consistent());
            debug_assert_eq!(entry.frame.backing, before.backing);
            for fit in Fit::ALL {
                if fit.pages(&entry.frame) != fit.pages(&before) {
                    entry.leaf[fit as usize] = Gaps::of(fit.pages(&entry.frame));
                    stale[fit as usize] = true;
                }
            }
        }
        for fit in Fit::ALL {
            if stale[fit as usize] {
                self.summarise(fit, frames_over(pages));
            }
        }
    }

    /// Records what now lies behind `frames`. This must precede their first edit.
    pub fn set_backing(&mut self, frames: &Range<usize>, backing: Backing) {
        let seams = |map: &Self| {
            let differs = |&index: &usize| map.frame(index - 1).backing != map.frame(index).backing;
            (frames.start.max(1)..=frames.end).filter(differs).count()
        };
        self.seams -= seams(self);
        self.entries[frames.clone()].iter_mut().for_each(|entry| entry.frame.backing = backing);
        self.seams += seams(self);
        let height = self.height();
        self.len = self.len.max(frames.end);
        for level in height + 1..=self.height() {
            for fit in Fit::ALL {
                self.rejoin(fit, level, 0);
            }
        }
    }

    #[inline]
    fn height(&self) -> u32 {
        usize::BITS - self.len.saturating_sub(1).leading_zeros()
    }

    /// The summary of the `index`th stretch of `1 << level` frames.
    #[inline]
    fn gaps(&self, fit: Fit, level: u32, index: usize) -> Gaps {
        match level {
            0 => self.entries[index].leaf[fit as usize],
            _ => self.entries[inner(level, index)].inner[fit as usize],
        }
    }

    /// Works out one summary from its halves, and says whether it changed.
    #[inline]
    fn rejoin(&mut self, fit: Fit, level: u32, index: usize) -> bool {
        let (low, high) =
            (self.gaps(fit, level - 1, 2 * index), self.gaps(fit, level - 1, 2 * index + 1));
        let joined = Gaps::join(low, high, (PAGES_PER_FRAME as u32) << (level - 1));
        core::mem::replace(&mut self.entries[inner(level, index)].inner[fit as usize], joined)
            != joined
    }

    fn summarise(&mut self, fit: Fit, frames: Range<usize>) {
        for level in 1..=self.height() {
            let mut changed = false;
            for index in frames.start >> level..((frames.end - 1) >> level) + 1 {
                changed |= self.rejoin(fit, level, index);
            }
            if !changed {
                return;
            }
        }
    }

    /// The length of the longest stretch of pages that `fit` accepts.
    #[inline]
    pub fn longest(&self, fit: Fit) -> usize {
        self.gaps(fit, self.height(), 0).longest as usize
    }

    /// The lowest `count` pages in a row that `fit` accepts, starting on a multiple of `align`.
    ///
    /// With an alignment it may pass over a tight fit, but not over one made of whole frames. Those
    /// are what is mapped for a request, which would otherwise search and map for ever.
    pub fn find(&self, fit: Fit, count: usize, align: usize) -> Option<Range<usize>> {
        let aligned =
            |start: usize| start.next_multiple_of(align)..start.next_multiple_of(align) + count;
        let tight = aligned(self.first_fit(fit, count)?);
        if align == 1 || self.accepts(fit, &tight) {
            return Some(tight);
        }
        let in_whole_frames = || {
            let [count, align] = [count, align].map(|pages| pages.div_ceil(PAGES_PER_FRAME));
            self.find_frames_below(self.len, count, align, |frame| fit.pages(frame) == WHOLE)
                .map(|frames| pages_of(&frames).start)
        };
        self.first_fit(fit, count + align - 1).or_else(in_whole_frames).map(aligned)
    }

    fn first_fit(&self, fit: Fit, count: usize) -> Option<usize> {
        if self.longest(fit) < count {
            return None;
        }
        let mut index = 0;
        for level in (0..self.height()).rev() {
            index *= 2;
            let low = self.gaps(fit, level, index);
            if (low.longest as usize) < count {
                index += 1;
                if (low.tail + self.gaps(fit, level, index).head) as usize >= count {
                    return Some((index << level) * PAGES_PER_FRAME - low.tail as usize);
                }
            }
        }
        let run = runs(fit.pages(self.frame(index))).find(|run| run.len() >= count)?;
        Some(index * PAGES_PER_FRAME + run.start)
    }

    /// Whether `fit` accepts all of `pages`.
    pub fn accepts(&self, fit: Fit, pages: &Range<usize>) -> bool {
        frames_over(pages).end <= self.len
            && split(pages).all(|(index, mask)| mask & !fit.pages(self.frame(index)) == 0)
    }

    /// The first pages in a row, `most` at most, that `pick` selects `within` a range.
    pub fn stretch(
        &self,
        within: &Range<usize>,
        most: usize,
        pick: impl Fn(&Frame) -> u64,
    ) -> Option<Range<usize>> {
        let mut found: Option<Range<usize>> = None;
        for (index, mask) in split(within) {
            let first = index * PAGES_PER_FRAME;
            let run = runs(pick(self.frame(index)) & mask)
                .next()
                .map(|run| first + run.start..first + run.end);
            match (&mut found, run) {
                (None, run) => found = run,
                (Some(found), Some(run)) if found.end == run.start && found.len() < most => {
                    found.end = run.end
                }
                _ => break,
            }
        }
        found
    }

    /// The lowest `count` frames in a row that `pick` selects, starting on a multiple of `align`.
    pub fn find_frames(
        &self,
        count: usize,
        align: usize,
        pick: impl Fn(&Frame) -> bool,
    ) -> Option<Range<usize>> {
        self.find_frames_below(FRAMES_PER_REGION, count, align, pick)
    }

    fn find_frames_below(
        &self,
        end: usize,
        count: usize,
        align: usize,
        pick: impl Fn(&Frame) -> bool,
    ) -> Option<Range<usize>> {
        let mut start = 0;
        while start + count <= end {
            match (start..start + count).rfind(|&index| !pick(self.frame(index))) {
                Some(obstacle) => start = (obstacle + 1).next_multiple_of(align),
                None => return Some(start..start + count),
            }
        }
        None
    }
}

/// Where an inner node is kept.
#[inline]
fn inner(level: u32, index: usize) -> usize {
    (index << level) + (1 << (level - 1)) - 1
}

#[cfg(test)]
mod tests {
    use super::*;

    fn empty() -> Box<PageMap> {
        let make = || Box::new(PageMap { len: 0, seams: 0, entries: [Entry::default(); _] });
        std::thread::Builder::new().stack_size(16 << 20).spawn(make).unwrap().join().unwrap()
    }

    #[test]
    fn searches_agree_with_a_scan() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut map = empty();
        for round in 0..1500 {
            if round % 200 == 0 {
                map.set_backing(&(map.len..map.len + random.usize(1..12)), Backing::Small);
            }
            let end = map.len * PAGES_PER_FRAME;
            let start = random.usize(..end);
            let pages = start..end.min(start + 1 + random.usize(..200));
            let (free, resident) = (random.bool(), random.bool());
            let set = |word: u64, mask: u64, on: bool| if on { word | mask } else { word & !mask };
            map.edit(&pages, |frame, mask| {
                frame.free = set(frame.free, mask, free);
                frame.resident = set(frame.resident, mask, resident);
            });
            for fit in Fit::ALL {
                let accepted: Vec<bool> = (0..end)
                    .map(|page| fit.pages(map.frame(page / 64)) >> (page % 64) & 1 == 1)
                    .collect();
                let count = 1 + random.usize(..150);
                let expected = accepted.windows(count).position(|pages| pages.iter().all(|&it| it));
                assert_eq!(map.find(fit, count, 1), expected.map(|start| start..start + count));
                if let Some(found) = map.find(fit, count, 16) {
                    assert!(found.start % 16 == 0 && accepted[found].iter().all(|&it| it));
                }
                let first = (start..end).find(|&page| accepted[page]);
                let expected = first
                    .map(|first| first..(first..end).find(|&page| !accepted[page]).unwrap_or(end));
                assert_eq!(
                    map.stretch(&(start..end), usize::MAX, |frame| fit.pages(frame)),
                    expected
                );
            }
        }
    }

    #[test]
    fn seams_follow_the_backing() {
        let mut map = empty();
        map.set_backing(&(0..10), Backing::Huge);
        map.set_backing(&(3..5), Backing::Small);
        assert_eq!(map.seams(), 3);
        map.set_backing(&(2..6), Backing::Huge);
        assert_eq!(map.seams(), 1);
        assert_eq!(map.find_frames(3, 4, |frame| frame.backing == Backing::Unmapped), Some(12..15));
    }
}
