//! Test-only: checks an arena's books against its maps and against the kernel.

use crate::node::Arena;
use crate::node::region::SHEET;
use crate::policy::gaps::runs;
use crate::policy::page_map::{Backing, Fit, Frame, pages_of};
use crate::policy::units::{FRAME, PAGE};
use crate::sys::memory::Extent;
use core::sync::atomic::Ordering::Relaxed;

/// Whether each of the kernel's real pages in `extent` is resident, or `None` if any is unmapped.
fn residency(extent: Extent) -> Option<Vec<bool>> {
    // SAFETY: `sysconf` has no preconditions, and `mincore` writes one byte for each page.
    unsafe {
        let mut report = vec![0; extent.len.div_ceil(libc::sysconf(libc::_SC_PAGESIZE) as usize)];
        (libc::mincore(extent.start as _, extent.len, report.as_mut_ptr()) == 0)
            .then(|| report.iter().map(|page| page & 1 == 1).collect())
    }
}

/// What an audit found, in bytes.
#[derive(Default, Debug)]
pub struct Audit {
    /// Pages that are not free.
    pub in_use: usize,
    /// Resident pages, giants and span tables.
    pub charged: usize,
    /// Cold pages that the kernel keeps in RAM all the same.
    pub unaccounted: usize,
}

impl Arena {
    /// Panics unless the totals agree with the maps. No thread but a helper may be using the heap.
    pub fn audit(&'static self) -> Audit {
        let _chores = self.chores.lock();
        let (mut audit, mut mapped) = (Audit { charged: self.resident(), ..Audit::default() }, 0);
        for region in self.regions() {
            let (map, totals) = (region.lock().map, &region.totals);
            let frames = || map.frames().map(|index| (index, map.frame(index)));
            let count = |word: fn(&Frame) -> u64| {
                frames().map(|(_, frame)| word(frame).count_ones() as usize).sum::<usize>()
            };
            assert_eq!(totals.resident.load(Relaxed), count(|frame| frame.resident));
            assert_eq!(totals.idle.load(Relaxed), count(Frame::idle));
            assert_eq!(totals.stock.load(Relaxed), count(Frame::stock));
            assert_eq!(count(|frame| frame.dirty & !frame.resident), 0, "cold pages are dirty");

            for (index, frame) in frames() {
                audit.charged += usize::from(frame.sheets) * SHEET;
                if matches!(frame.backing, Backing::Unmapped | Backing::Barred) {
                    continue;
                }
                assert_eq!(frame.free | frame.resident, u64::MAX, "cold pages are in use");
                let extent = region.extent(&pages_of(&(index..index + 1)));
                let report = residency(extent).expect("a frame on the books is mapped");
                let step = FRAME / report.len();
                let cold = runs(Fit::Cold.pages(frame))
                    .flat_map(|run| &report[run.start * PAGE / step..run.end * PAGE / step]);
                audit.unaccounted += cold.filter(|&&resident| resident).count() * step;
                audit.in_use += frame.free.count_zeros() as usize * PAGE;
                mapped += FRAME;
            }
        }
        assert_eq!(self.counters.mapped.load(Relaxed), mapped);
        audit
    }
}
