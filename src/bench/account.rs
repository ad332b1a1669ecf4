//! The kernel's account of this process's memory. Nothing here relies on the heap's own figures.

#![allow(unsafe_code)]

use std::fs;
use std::ops::Range;

use crate::sys::topology::Node;
use crate::sys::{file, numa};

/// Pages asked about in each buffer. Being odd, it does not fall in step with interleaving.
const SAMPLES: usize = 31;

/// A buffer that has been written and is kept until the process ends.
pub struct Filled {
    pub bytes: &'static [u8],
    /// Where its writer ran.
    pub filled_on: Option<Node>,
}

impl Filled {
    /// A buffer that this thread has just written.
    pub fn here(bytes: &'static [u8]) -> Self {
        Self { bytes: std::hint::black_box(bytes), filled_on: current_node() }
    }

    /// The nodes of some evenly spaced pages; none if the kernel won't say.
    pub fn nodes(&self) -> impl Iterator<Item = Node> {
        let sampled = self.bytes.chunks(self.bytes.len().div_ceil(SAMPLES));
        sampled.filter_map(|part| numa::node_of_page(part.as_ptr().addr()).ok()?)
    }
}

pub fn current_node() -> Option<Node> {
    numa::current_cpu_and_node().ok().map(|(_, node)| node)
}

/// The page faults of all threads so far.
pub fn faults() -> u64 {
    // SAFETY: the structure holds only integers, and the call fills it.
    let usage = unsafe {
        let mut usage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &raw mut usage);
        usage
    };
    (usage.ru_minflt + usage.ru_majflt) as u64
}

/// The most that has been resident. Unlike `getrusage`, it leaves out the parent before `exec`.
pub fn peak() -> Option<usize> {
    let [peak, hugetlb] =
        file::sizes(format_args!("/proc/self/status"), ["VmHWM:", "HugetlbPages:"])?;
    Some(peak? + hugetlb.unwrap_or(0))
}

/// The share of the buffers' pages whose node is `wanted`, by `move_pages`.
pub fn share_on(buffers: &[Filled], wanted: impl Fn(Node, &Filled) -> bool) -> Option<f64> {
    let (mut hits, mut all) = (0, 0);
    for buffer in buffers {
        for node in buffer.nodes() {
            hits += usize::from(wanted(node, buffer));
            all += 1;
        }
    }
    ratio(hits, all)
}

/// The share of the buffers' pages that is where their writers ran.
pub fn local_share(buffers: &[Filled]) -> Option<f64> {
    share_on(buffers, |node, buffer| Some(node) == buffer.filled_on)
}

/// The share of huge pages in what is resident of the mappings that hold the buffers, by `smaps`.
pub fn huge_share(buffers: &[Filled]) -> Option<f64> {
    let holds_a_buffer = |mapping: Range<usize>| {
        let mut ranges = buffers.iter().map(|buffer| buffer.bytes.as_ptr_range());
        ranges.any(|range| range.start.addr() < mapping.end && mapping.start < range.end.addr())
    };
    let (mut huge, mut all, mut counted) = (0, 0, false);
    for line in String::from_utf8_lossy(&fs::read("/proc/self/smaps").ok()?).lines() {
        let mut words = line.split_whitespace();
        let key = words.next()?;
        let kib = words.next().and_then(|kib| kib.parse().ok()).unwrap_or(0);
        match key {
            _ if !key.ends_with(':') => counted = holds_a_buffer(addresses(key)?),
            "Rss:" if counted => all += kib,
            "AnonHugePages:" if counted => huge += kib,
            // `Rss` leaves these out.
            "Private_Hugetlb:" if counted => (huge, all) = (huge + kib, all + kib),
            _ => {}
        }
    }
    ratio(huge, all)
}

fn addresses(range: &str) -> Option<Range<usize>> {
    let (start, end) = range.split_once('-')?;
    Some(usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
}

pub fn ratio(part: usize, whole: usize) -> Option<f64> {
    (whole > 0).then(|| part as f64 / whole as f64)
}
