//! Which pages the process has written, by the kernel's account. No page is read to find out.

use super::call::call;
use super::file::{self, File};
use super::memory::{self, Extent};
use super::{headroom, sandbox};

const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
/// Neither the page of zeroes, which a mere read maps, nor shared with a parent or child.
const EXCLUSIVE: u64 = 1 << 56;

/// How many pages one call reports on. The report lies on the stack.
const BATCH: usize = 256;

/// What the kernel says of one of its pages.
#[derive(Clone, Copy)]
pub struct Page(u64);

impl Page {
    pub fn is_resident(self) -> bool {
        self.0 & PRESENT != 0
    }

    pub fn is_written(self) -> bool {
        self.0 & SWAPPED != 0 || self.0 & (PRESENT | EXCLUSIVE) == PRESENT | EXCLUSIVE
    }
}

/// The process's page map, or `mincore` in its place.
pub struct Pagemap(Option<File>);

impl Pagemap {
    /// A process that has changed its user is locked out of its own page map, and gets the rough one.
    pub fn open() -> Option<Self> {
        // SAFETY: the call only returns a setting.
        let is_locked_out =
            || unsafe { call(libc::SYS_prctl, [libc::PR_GET_DUMPABLE as usize]) } != Ok(1);
        let file = File::open(format_args!("/proc/thread-self/pagemap"));
        file.map(|file| Self(Some(file))).or_else(|| is_locked_out().then(Self::rough)?)
    }

    /// `mincore`, which needs no file, but takes a page that was only read for one that was written. A filter
    /// might kill for it.
    pub fn rough() -> Option<Self> {
        (!sandbox::is_filtered()).then_some(Self(None))
    }

    /// Whether a page that was only read is told from one that was written.
    pub fn is_exact(&self) -> bool {
        self.0.is_some()
    }

    /// Visits each page that `extent` overlaps, unless the kernel stops answering.
    pub fn each(&self, extent: Extent, mut visit: impl FnMut(Extent, Page)) -> Option<()> {
        let size = memory::real_page_size();
        let extent = extent.grown_to(size);
        for start in (extent.start..extent.end()).step_by(BATCH * size) {
            let entries = &mut [[0; 8]; BATCH][..BATCH.min((extent.end() - start) / size)];
            self.read(start, entries)?;
            for (index, entry) in entries.iter().enumerate() {
                visit(Extent::new(start + index * size, size), Page(u64::from_ne_bytes(*entry)));
            }
        }
        Some(())
    }

    /// The bytes of `extent` that lie on written pages.
    pub fn written(&self, extent: Extent) -> usize {
        let mut bytes = 0;
        self.each(extent, |at, page| bytes += if page.is_written() { at.len } else { 0 });
        bytes.min(extent.len)
    }

    fn read(&self, start: usize, entries: &mut [[u8; 8]]) -> Option<()> {
        if let Some(file) = &self.0 {
            return file.fill_from(
                (start / memory::real_page_size() * 8) as u64,
                entries.as_flattened_mut(),
            );
        }
        let mut report = [0_u8; BATCH];
        let (len, out) =
            (entries.len() * memory::real_page_size(), report.as_mut_ptr().expose_provenance());
        // SAFETY: the kernel writes one byte for each page, and there are no more than `BATCH`.
        unsafe { call(libc::SYS_mincore, [start, len, out]) }.ok()?;
        for (entry, state) in entries.iter_mut().zip(report) {
            *entry = (u64::from(state & 1) * (PRESENT | EXCLUSIVE)).to_ne_bytes();
        }
        Some(())
    }
}

/// The bytes of anonymous memory that the process has in RAM.
pub fn anonymous_bytes() -> Option<usize> {
    file::find(format_args!("/proc/thread-self/statm"), |line| {
        let mut pages = line.split(' ').skip(1).map(str::parse::<usize>);
        Some(pages.next()?.ok()?.saturating_sub(pages.next()?.ok()?) * memory::real_page_size())
    })
}

/// How many page faults the process has taken that needed no reading from a disk.
pub fn faults() -> Option<usize> {
    headroom::usage().map(|usage| usage.ru_minflt as usize)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::fixture::skip;
    use crate::sys::memory;

    #[test]
    fn only_pages_that_were_written_count() {
        let Some(pagemap) = Pagemap::open() else { return skip("the page map is hidden") };
        let (size, extent) =
            (memory::real_page_size(), memory::map(600 * memory::real_page_size()).unwrap());
        _ = memory::advise(extent, memory::Advice::SmallPages);
        // SAFETY: the pages lie in the new mapping.
        unsafe {
            let page = |index: usize| memory::pointer::<u8>(extent.start + index * size);
            [0, 255, 256, 599].into_iter().for_each(|index| page(index).write_volatile(1));
            page(7).read_volatile();
        }
        assert_eq!(pagemap.written(extent), 4 * size);
        if let Some(rough) = Pagemap::rough() {
            assert_eq!(rough.written(extent), 5 * size);
        }
    }
}
