//! Test-only: checks an arena's books against its maps and against the kernel.

use super::arena::Arena;
use super::region::SHEET;
use crate::policy::page_map::HugePage;
use crate::policy::units::{PAGE, PAGES_PER_HUGE_PAGE};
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
    /// Resident pages, direct mappings and span tables.
    pub charged: usize,
    /// Cold pages that the kernel keeps in RAM all the same.
    pub unaccounted: usize,
}

/// Panics unless the totals agree with the maps. No other thread may be using the heap.
pub fn audit(arena: &'static Arena) -> Audit {
    let mut audit = Audit { charged: arena.resident(), ..Audit::default() };
    for region in arena.regions() {
        let (mapped, locked, totals) = (region.space.lock().mapped, region.lock(), &region.totals);
        let all = locked.map.pages();
        let count = |word: fn(&HugePage) -> u64| locked.count(&all, word);
        assert_eq!(totals.resident.load(Relaxed), count(|huge| huge.resident));
        assert_eq!(totals.idle.load(Relaxed), count(HugePage::idle));
        assert_eq!(totals.stock.load(Relaxed), count(HugePage::stock));
        assert_eq!(mapped, count(|huge| huge.mapped) * PAGE);
        audit.in_use += count(|huge| (huge.resident & !huge.free) | huge.promised) * PAGE;
        // A huge page in which somebody else has a mapping is never vacant, and keeps its sheets.
        let huge_pages =
            (0..all.end / PAGES_PER_HUGE_PAGE).map(|index| locked.map.huge_page(index));
        let unshared = huge_pages.filter(|huge| huge.free | huge.resident == u64::MAX);
        audit.charged += unshared.map(|huge| usize::from(huge.sheets)).sum::<usize>() * SHEET;
        drop(locked);

        for pages in region.stretches(all, |huge| huge.mapped & huge.decommitted()) {
            let report = residency(region.extent(&pages)).expect("pages on the books are mapped");
            let resident = report.iter().filter(|&&is_resident| is_resident).count();
            audit.unaccounted += resident * pages.len() * PAGE / report.len();
        }
    }
    audit
}
