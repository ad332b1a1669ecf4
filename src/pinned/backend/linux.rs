//! All that the pool asks of Linux: mapping, placing, prefaulting and locking regions.

use super::fork::{self, Hidden};
use crate::pinned::error::{Bytes, Error, ErrorKind, bail};
use crate::sys::call::Errno;
use crate::sys::headroom::{self, Headroom};
use crate::sys::ids::NodeSet;
use crate::sys::memory::{self, Advice, Extent};
use crate::sys::numa::{self, Policy};
use crate::sys::topology::{Node, Topology};
use crate::sys::{file, pin};
use memmap2::{MmapMut, MmapRaw};
use std::ops::Range;
use std::{io, thread};

pub use super::fork::generation;
pub use crate::sys::memory::page_size;
#[cfg(feature = "cuda")]
pub use crate::sys::pin::at_exit;

/// The least that is worth a thread of its own to prefault: some milliseconds of zeroing.
const PREFAULT_SHARE: usize = 32 << 20;

/// One part in this many of the available memory is never pinned, since the kernel needs page
/// tables for the region and cannot reclaim all that it counts as available.
const KEPT_BACK: usize = 16;

/// Gets the process ready for its first pool.
pub fn prepare() -> Result<(), Error> {
    fork::watch();
    Ok(())
}

/// The most memory that the machine and its cgroups allow this process.
pub fn memory_limit() -> usize {
    tightest(|bound| bound.limit)
}

fn tightest(figure: fn(Headroom) -> usize) -> usize {
    let mut least = usize::MAX;
    headroom::each(|bound| least = least.min(figure(bound)));
    least
}

/// The nodes that this thread can take memory from.
fn usable_nodes() -> NodeSet {
    let nodes = Topology::SYSTEM.with_memory();
    numa::allowed_nodes().map_or(nodes, |allowed| nodes.intersection(&allowed))
}

/// Fails unless memory can be had from `node`.
pub fn check_node(node: u32) -> Result<(), Error> {
    let usable = usable_nodes();
    if !usable.contains(node) {
        let usable: Vec<_> = usable.iter().collect();
        bail!(InvalidInput, "this process has no memory on node {node}; choose one of {usable:?}");
    }
    Ok(())
}

/// The node for a region near a device, or else near this thread; none if `numactl` has named some.
pub fn node_near(device: Option<u32>) -> Option<u32> {
    let device = match numa::inherited_policy().unwrap_or(Policy::Default) {
        Policy::Default => device,
        // The threads that prefault the region may run anywhere, so this too needs a node.
        Policy::Local => None,
        _ => return None,
    };
    let near = device.map(Node).or_else(|| Some(numa::current_cpu_and_node().ok()?.1))?;
    Topology::SYSTEM.nearest(near, &usable_nodes()).map(|node| node.0)
}

/// The node that a PCI device hangs from.
#[cfg(feature = "cuda")]
pub fn node_of_pci_device(bus_id: &str) -> Option<u32> {
    Topology::SYSTEM.node_of_pci_device(bus_id).map(|node| node.0)
}

/// The memory of a region.
pub struct Mapping {
    extent: Extent,
    // In this order: a child must not refill what has been unmapped.
    _hidden: Hidden,
    _map: MmapRaw,
}

impl Mapping {
    /// Maps `len` bytes that will be huge pages on `node` once they are touched.
    pub fn new(len: usize, node: Option<u32>) -> Result<Self, Error> {
        // Faulting in more than there is ends in the OOM killer, not in an error.
        let available = tightest(|bound| bound.available);
        if len > available - available / KEPT_BACK {
            let (len, available) = (Bytes(len), Bytes(available));
            bail!(OutOfMemory, "cannot pin {len} with {available} of memory left; ask for less");
        }
        let huge = Topology::SYSTEM.huge_page_size().filter(|&huge| huge <= len);
        let align = huge.unwrap_or_else(page_size);
        let map = match MmapMut::map_anon(len.saturating_add(align - page_size())) {
            Ok(map) => MmapRaw::from(map),
            Err(error) => {
                bail!(OutOfMemory, "cannot map {}: {error}; see `ulimit -v`", Bytes(len))
            }
        };
        let extent = Extent::new(map.as_mut_ptr().expose_provenance().next_multiple_of(align), len);
        // A refusal of either hint costs speed only.
        if let Some(node) = node {
            let mut nodes = NodeSet::EMPTY;
            nodes.insert(node);
            let _ = numa::place(extent, &Policy::Prefer(nodes));
        }
        let _ = memory::advise(extent, Advice::HugePages);
        // SAFETY: the extent lies in `map`, which is dropped after this.
        let hidden = unsafe { Hidden::new(extent) };
        let hidden = hidden.map_err(|errno| refused("keep a region from children", errno))?;
        Ok(Self { extent, _hidden: hidden, _map: map })
    }

    pub fn range(&self) -> Range<usize> {
        self.extent.start..self.extent.end()
    }

    /// The node of the first page, once that is resident. A kernel without NUMA has only node 0.
    pub fn node(&self) -> Option<u32> {
        numa::node_of_page(self.extent.start).ok()?.map(|node| node.0)
    }

    /// Faults every page in, on up to `threads` threads.
    pub fn prefault(&mut self, threads: usize) {
        let Extent { start, len } = self.extent;
        let share = len.div_ceil(threads).next_multiple_of(PREFAULT_SHARE);
        let touch = |offset: usize| {
            let part = Extent::new(start + offset, share.min(len - offset));
            // SAFETY: the mapping is new and borrowed mutably, and the parts are disjoint.
            unsafe { memory::touch(part, page_size()) };
        };
        thread::scope(|scope| {
            for offset in (share..len).step_by(share) {
                if thread::Builder::new().spawn_scoped(scope, move || touch(offset)).is_err() {
                    touch(offset);
                }
            }
            touch(0);
        });
    }

    /// Faults every page in and locks it. The kernel looks at the limit first.
    pub fn lock(&self) -> Result<(), Error> {
        match (pin::lock(self.extent), pin::lock_limit()) {
            (Ok(()), _) => Ok(()),
            (Err(Errno(libc::ENOMEM | libc::EPERM)), Some(limit)) => bail!(
                LockLimit,
                "cannot lock {}: RLIMIT_MEMLOCK is {}, and this process has locked {}; raise it \
                 with `ulimit -l`, systemd's `LimitMEMLOCK=` or Docker's `--ulimit memlock=-1`, or \
                 grant CAP_IPC_LOCK",
                Bytes(self.extent.len),
                Bytes(file::addressable(limit)),
                Bytes(pin::locked().unwrap_or(0)),
            ),
            (Err(errno), _) => Err(refused("lock a region", errno)),
        }
    }

    /// Unlocks some pages and gives them back to the kernel.
    ///
    /// # Safety
    /// `part` lies in this mapping, no device knows of it, and nothing needs its contents.
    pub unsafe fn unlock(&self, part: Range<usize>) -> Result<(), Error> {
        let part = Extent::between(part.start, part.end);
        pin::unlock(part).map_err(|errno| refused("unlock a region", errno))?;
        // SAFETY: as the caller promises. If this fails, the pages go with the mapping.
        let _ = unsafe { memory::discard(part) };
        Ok(())
    }
}

fn refused(action: &str, Errno(code): Errno) -> Error {
    let cause = io::Error::from_raw_os_error(code);
    Error::new(ErrorKind::OutOfMemory, format!("cannot {action}: {cause}"))
}
