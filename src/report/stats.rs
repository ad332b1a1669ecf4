//! The heap's figures, and their table.

use super::Fallback;
use core::fmt;

/// As many nodes as [`Stats`] has room for. It holds them inline, so that it can be read at a limit
/// and does not disturb what it measures.
const NODES_MAX: usize = 64;

/// Defines each figure once, for [`Stats`], [`NodeStats`], the table and serde.
macro_rules! figures {
    ($($(#[doc = $doc:literal])* $name:ident: $type:ty, $cell:ident;)*) => {
        /// The figures of one node.
        #[derive(Clone, Copy, PartialEq, Eq, Debug, Default)]
        #[cfg_attr(feature = "serde", derive(serde::Serialize))]
        #[non_exhaustive]
        pub struct NodeStats {
            /// The kernel's number for the node.
            pub node: u32,
            $($(#[doc = $doc])* pub $name: $type,)*
        }

        /// The figures of the whole heap, from [`stats`](crate::stats). Amounts of memory are in bytes.
        ///
        /// They are read while other threads go on, and so need not add up exactly. `Display`
        /// prints them as a table.
        #[derive(Clone, PartialEq, Eq, Debug, Default)]
        #[cfg_attr(feature = "serde", derive(serde::Serialize))]
        #[non_exhaustive]
        pub struct Stats {
            $($(#[doc = $doc])* pub $name: $type,)*
            nodes: Few<NodeStats, NODES_MAX>,
            dense_sizes: Few<usize, 32>,
            fallbacks: Few<Fallback, { Fallback::ALL.len() }>,
        }

        #[cfg(target_os = "linux")]
        impl NodeStats {
            /// The `index`th of `count` near-equal parts.
            pub(crate) fn part(&self, node: u32, index: usize, count: usize) -> Self {
                Self { node, $($name: (self.$name + index as $type) / count as $type,)* }
            }
        }

        impl Stats {
            /// Adds figures to the totals and to their node's.
            #[cfg(target_os = "linux")]
            pub(crate) fn add(&mut self, more: &NodeStats) {
                $(self.$name += more.$name;)*
                if let Some(node) = self.node_mut(more.node) {
                    $(node.$name += more.$name;)*
                }
            }

            fn write_rows(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                $(self.write_row(f, stringify!($name), $cell(self.$name as u64), |node| $cell(node.$name as u64))?;)*
                Ok(())
            }
        }
    };
}

figures! {
    /// The blocks that the program holds, rounded up to their classes. Cached blocks are not live.
    live: usize, Bytes;
    /// What the heap keeps in RAM: an upper bound while blocks are unwritten. Only the total
    /// includes the heap's metadata.
    resident: usize, Bytes;
    /// The most that has been resident.
    peak: usize, Bytes;
    /// Free blocks in threads' caches.
    cached: usize, Bytes;
    /// Free pages that are resident, whether used before or not.
    idle: usize, Bytes;
    /// Those of them that are prefaulted and have not been used yet.
    stock: usize, Bytes;
    /// Small blocks that came straight from a thread's cache.
    small_hits: u64, Count;
    /// Small blocks for which a cache had to be refilled.
    small_misses: u64, Count;
    /// Chunks, of 256 KiB to 32 MiB, that came straight from a thread's cache.
    chunk_hits: u64, Count;
    /// Chunks that came from an arena.
    chunk_misses: u64, Count;
    /// Memory that the program's own threads have prefaulted, `reserve` included.
    prefaulted_by_workers: u64, Bytes;
    /// Memory that the helper has prefaulted.
    prefaulted_by_helper: u64, Bytes;
    /// Memory that was prefaulted, or part of a huge page, and went back without having been used.
    prefaulted_unused: u64, Bytes;
    /// Memory given back to the kernel.
    purged: u64, Bytes;
    /// How many times memory was given back.
    purges: u64, Count;
    /// Requests that went to another node because their own was full.
    spills: u64, Count;
    /// Blocks freed by a thread on another node than theirs, counted on the thread's.
    cross_node_frees: u64, Count;
}

impl Stats {
    /// The figures of each node in use, in order, 64 at most. Interleaved memory is shared evenly.
    pub fn nodes(&self) -> &[NodeStats] {
        self.nodes.as_slice()
    }

    /// The sizes of block that the program has been seen to fill, and that so get huge pages. Each is a
    /// power of two, and stands for the blocks from over half of it up to it. Those of up to 4 KiB
    /// need no evidence, and are not listed.
    pub fn dense_sizes(&self) -> &[usize] {
        self.dense_sizes.as_slice()
    }

    #[cfg(target_os = "linux")]
    pub(crate) fn add_dense_size(&mut self, size: usize) {
        if let Err(index) = self.dense_sizes().binary_search(&size) {
            self.dense_sizes.insert(index, size);
        }
    }

    /// What the heap is doing without.
    pub fn fallbacks(&self) -> &[Fallback] {
        self.fallbacks.as_slice()
    }

    #[cfg(target_os = "linux")]
    pub(crate) fn add_fallback(&mut self, fallback: Fallback) {
        self.fallbacks.insert(self.fallbacks.len, fallback);
    }

    #[cfg(target_os = "linux")]
    fn node_mut(&mut self, node: u32) -> Option<&mut NodeStats> {
        match self.nodes().binary_search_by_key(&node, |stats| stats.node) {
            Ok(index) => self.nodes.items.get_mut(index),
            Err(index) => self.nodes.insert(index, NodeStats { node, ..NodeStats::default() }),
        }
    }

    /// With one node, its column would repeat the total.
    fn columns(&self) -> &[NodeStats] {
        if self.nodes().len() > 1 { self.nodes() } else { &[] }
    }

    fn write_row(
        &self,
        f: &mut fmt::Formatter<'_>,
        name: &str,
        total: Cell,
        cell: fn(&NodeStats) -> Cell,
    ) -> fmt::Result {
        name.split('_').try_for_each(|word| write!(f, "{word} "))?;
        write!(f, "{:1$}{total}", "", 21 - name.len())?;
        self.columns().iter().try_for_each(|node| write!(f, "{}", cell(node)))?;
        writeln!(f)
    }
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:22}{:>14}", "numaheap", "total")?;
        for NodeStats { node, .. } in self.columns() {
            write!(f, "{:>1$} {node}", "node", 12 - node.checked_ilog10().unwrap_or(0) as usize)?;
        }
        writeln!(f)?;
        self.write_rows(f)?;
        self.write_row(f, "small_hit_rate", Rate(self.small_hits, self.small_misses), |it| {
            Rate(it.small_hits, it.small_misses)
        })?;
        self.write_row(f, "chunk_hit_rate", Rate(self.chunk_hits, self.chunk_misses), |it| {
            Rate(it.chunk_hits, it.chunk_misses)
        })?;
        match self.dense_sizes() {
            [] => write!(f, "{:22}{:>14}", "dense sizes", "none"),
            [first, rest @ ..] => {
                write!(f, "{:22}{}", "dense sizes", SizeBand(*first))?;
                rest.iter().try_for_each(|&size| write!(f, "; {}", SizeBand(size)))
            }
        }?;
        writeln!(f)?;
        match self.fallbacks() {
            [] => write!(f, "{:22}{:>14}", "fallbacks", "none"),
            [first, rest @ ..] => {
                write!(f, "{:22}{first}", "fallbacks")?;
                rest.iter().try_for_each(|fallback| write!(f, "; {fallback}"))
            }
        }
    }
}

/// A cell of the table, 14 characters wide.
enum Cell {
    Bytes(u64),
    Count(u64),
    /// Hits and misses.
    Rate(u64, u64),
}

use Cell::{Bytes, Count, Rate};

impl fmt::Display for Cell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Bytes(bytes) => {
                let power = (bytes.max(1).ilog2() / 10).clamp(1, 5);
                let unit = ["KiB", "MiB", "GiB", "TiB", "PiB"][power as usize - 1];
                write!(f, "{:10.1} {unit}", bytes as f64 / (1_u64 << (10 * power)) as f64)
            }
            Count(count) => write!(f, " {count:13}"),
            Rate(0, 0) => write!(f, "{:>14}", "-"),
            Rate(hits, misses) => {
                write!(f, "{:13.1}%", 100.0 * hits as f64 / (hits + misses) as f64)
            }
        }
    }
}

/// The sizes from half of this power of two, which is 8 KiB or more, up to it.
struct SizeBand(usize);

impl fmt::Display for SizeBand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = ((self.0 / 2).ilog2() / 10).clamp(1, 3);
        let (size, unit) = (self.0 >> (10 * power), ["KiB", "MiB", "GiB"][power as usize - 1]);
        write!(f, "{}-{size} {unit}", size / 2)
    }
}

/// What the unused places of a [`Few`] hold.
trait Blank: Copy {
    fn blank() -> Self;
}

impl Blank for NodeStats {
    fn blank() -> Self {
        Self::default()
    }
}

impl Blank for usize {
    fn blank() -> Self {
        0
    }
}

impl Blank for Fallback {
    fn blank() -> Self {
        Self::NoHugePages
    }
}

/// A list of up to `N` items that needs no allocation.
#[derive(Clone, PartialEq, Eq)]
struct Few<T, const N: usize> {
    items: [T; N],
    len: usize,
}

impl<T: Blank, const N: usize> Default for Few<T, N> {
    fn default() -> Self {
        Self { items: [T::blank(); N], len: 0 }
    }
}

impl<T, const N: usize> Few<T, N> {
    fn as_slice(&self) -> &[T] {
        &self.items[..self.len]
    }

    #[cfg(target_os = "linux")]
    fn insert(&mut self, index: usize, item: T) -> Option<&mut T> {
        *self.items.get_mut(self.len)? = item;
        self.len += 1;
        self.items[index..self.len].rotate_right(1);
        self.items.get_mut(index)
    }
}

impl<T: fmt::Debug, const N: usize> fmt::Debug for Few<T, N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_slice().fmt(f)
    }
}

#[cfg(feature = "serde")]
impl<T: serde::Serialize, const N: usize> serde::Serialize for Few<T, N> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.as_slice().serialize(serializer)
    }
}
