//! Makes room on a node that is full of page cache.
//!
//! The kernel would rather take a page from another node than reclaim one here, and has no call that
//! lets an ordinary process ask it to. But it does reclaim for pages that are moved to a node. So a
//! *balloon* of scratch memory is moved there and then freed, and later faults find its place empty.

use super::call::call;
use super::file;
use super::ids::NodeSet;
use super::memory::{self, Advice, Extent};
use super::numa::{self, Policy};
use super::topology::{Node, Topology};

const MIB: usize = 1 << 20;

/// The balloon grows by no more than this between two looks at the node.
const STEP: usize = 32 * MIB;

/// Freed pages wait in lists of the CPUs', where the watermarks do not count them.
const SLACK: usize = 16 * MIB;

/// The most that the kernel's lowest watermark can lie under the one at which it spills.
const BETWEEN_WATERMARKS: usize = 2048 * MIB;

/// How many bytes the kernel will take from `node` before it turns to another, if it says. It is
/// negative while the node is under its watermarks. The file has a part for each CPU, so this is slow.
pub fn free(node: Node) -> Option<isize> {
    free_under("", node)
}

fn free_under(root: &str, node: Node) -> Option<isize> {
    let (mut is_ours, mut total) = (false, None);
    let [mut free, mut min, mut low] = [0_isize; 3];
    file::lines(format_args!("{root}/proc/zoneinfo"), |line| {
        let mut words = line.split([' ', ',', '(', ')']).filter(|word| !word.is_empty());
        let key = words.next();
        let mut numbers = words.filter_map(|word| word.parse::<u32>().ok());
        let mut number = || numbers.next().unwrap_or(0) as isize;
        match key {
            Some("Node") => is_ours = number() == node.0 as isize,
            Some("pages") => free = number(),
            Some("min") => min = number(),
            Some("low") => low = number(),
            // A low zone keeps so many pages from the allocations that could use a higher one.
            Some("protection:") if is_ours => {
                let kept = numbers.max().unwrap_or(0) as isize;
                *total.get_or_insert(0_isize) += (free - kept).max(min) - low;
            }
            _ => {}
        }
    })?;
    total.map(|pages| pages.saturating_mul(memory::real_page_size() as isize))
}

/// The bytes that are free on `node` in pieces of at least `size`, if the kernel says.
pub fn free_in_pieces(node: Node, size: usize) -> Option<usize> {
    let mut total = 0;
    file::lines(format_args!("/proc/buddyinfo"), |line| {
        let mut numbers = line.split([' ', ',']).filter_map(|word| word.parse::<usize>().ok());
        if numbers.next() == Some(node.0 as usize) {
            let lengths = (0..24).map(|order| memory::real_page_size() << order);
            let pieces = lengths.zip(numbers).filter(|&(len, _)| len >= size);
            total += pieces.map(|(len, count)| len * count).sum::<usize>();
        }
    })?;
    Some(total)
}

/// The bytes of the node's page cache that are clean, and that no process has mapped.
fn clean_cache(node: Node) -> usize {
    let keys = ["Active(file):", "Inactive(file):", "Dirty:", "Writeback:", "Mapped:"];
    let sizes = Topology::SYSTEM.meminfo(node, keys).unwrap_or_default();
    let [active, inactive, in_use @ ..] = sizes.map(Option::unwrap_or_default);
    in_use.into_iter().fold(active.saturating_add(inactive), usize::saturating_sub)
}

/// Drops clean page cache until `bytes` fit on `node`, and says whether they do. The process has about
/// that much more in RAM meanwhile, and never more than its limits have to `spare`.
pub fn reclaim(node: Node, bytes: usize, spare: usize) -> bool {
    let wanted = bytes.saturating_add(SLACK).min(isize::MAX as usize / 2) as isize;
    let Some(mut room) = free(node) else { return false };
    let align = Topology::SYSTEM.huge_page_size().unwrap_or(2 * MIB).min(STEP);
    let most = (wanted + room.min(0).abs()) as usize + BETWEEN_WATERMARKS.min(bytes / 4 + STEP);
    let is_worthwhile = || clean_cache(node) >= (wanted - room) as usize / 4;
    let balloon = (room < bytes as isize && is_worthwhile())
        .then(|| {
            memory::reserve_aligned(most.next_multiple_of(align).min(spare / align * align), align)
                .ok()
        })
        .flatten();
    let Some(balloon) = balloon else { return room >= bytes as isize };
    let hidden = [balloon.start, balloon.len, libc::MADV_DONTFORK as usize];
    // SAFETY: a child that another thread forks meanwhile has no thread that knows of the balloon.
    _ = unsafe { call(libc::SYS_madvise, hidden) };
    let mut size = 0;
    while room + (size as isize) < wanted {
        // What is free on the node has to be taken first.
        let missing = (wanted - room.min(0)) as usize - size;
        let to_be_had = (room.max(0) as usize + clean_cache(node) / 2) / align * align;
        let len = missing.next_multiple_of(align).min(STEP).min(to_be_had).min(balloon.len - size);
        // SAFETY: the balloon is new, and nobody else knows of it.
        if len == 0 || !unsafe { inflate(Extent::new(balloon.start + size, len), node) } {
            break;
        }
        (size, room) = (size + len, free(node).unwrap_or(0));
    }
    // SAFETY: as above.
    _ = unsafe { memory::unmap(balloon) };
    room + size as isize >= bytes as isize
}

/// # Safety
/// `part` is a reservation of the caller's.
unsafe fn inflate(part: Extent, node: Node) -> bool {
    let is_placed = numa::place(part, &Policy::Prefer(NodeSet::only(node.0))).is_ok();
    // Huge pages leave room for huge pages.
    _ = memory::advise(part, Advice::HugePages);
    // SAFETY: as the caller promises.
    unsafe {
        is_placed && memory::open(part).is_ok() && {
            // The kernel drops the pages of zeroes in a huge page that it has to split.
            for address in (part.start..part.end()).step_by(memory::real_page_size()) {
                memory::pointer::<u8>(address).write_volatile(1);
            }
            numa::fetch(part, node).is_ok()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::fixture::Tree;

    #[test]
    fn a_zone_counts_from_its_low_watermark_and_beyond_what_it_keeps_back() {
        let zone = |node, free, kept| {
            format!(
                "Node {node}, zone    DMA32\n  pages free     {free}\n        min      100\n        \
                 low      120\n        high     140\n        protection: (0, {kept}, {kept})\n  \
                 pagesets\n    cpu: 0\n              high:  480\n"
            )
        };
        let tree = Tree::new();
        let zones = [zone(0, 3000, 250_000), zone(0, 1000, 300), zone(12, 110, 0)];
        tree.write("proc/zoneinfo", zones.concat());
        let pages = |node| {
            free_under(tree.root(), Node(node)).map(|it| it / memory::real_page_size() as isize)
        };
        assert_eq!([0, 12, 1].map(pages), [Some(-20 + 580), Some(-10), None]);
    }
}
