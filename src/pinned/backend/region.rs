//! Pinning and unpinning regions, with `mlock` or through a back end. No lock is held here.

use super::Backend;
use super::host::{self, Mapping};
use crate::pinned::error::Error;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::Arc;

/// One thread copies about 8 GB/s, and it takes this many to fill a PCIe 5 link.
pub const MOST_THREADS: usize = 8;

/// How many threads it makes sense to use here, for prefaulting or copying.
pub fn most_threads() -> usize {
    std::thread::available_parallelism().map_or(1, |cores| cores.get().min(MOST_THREADS))
}

/// Pinned memory. It is unmapped when the last of its parts has been unpinned.
pub struct Region {
    mapping: Mapping,
    pub node: u32,
}

impl Region {
    pub fn range(&self) -> Range<usize> {
        self.mapping.range()
    }
}

/// How and where a pool pins.
pub struct Pinner {
    /// `None` stands for `mlock`.
    pub backend: Option<Box<dyn Backend>>,
    /// The node that the user chose.
    pub node: Option<u32>,
}

impl Pinner {
    /// Whether this is `mlock`, which can unpin part of a region and never waits for a device.
    pub fn is_mlock(&self) -> bool {
        self.backend.is_none()
    }

    /// The node for a region that the calling thread needs.
    pub fn choose_node(&self) -> Option<u32> {
        self.node.or_else(|| host::node_near(self.backend.as_ref().and_then(|it| it.node())))
    }

    pub fn pin(&self, len: usize, node: Option<u32>) -> Result<Arc<Region>, Error> {
        let mut mapping = Mapping::new(len, node)?;
        match &self.backend {
            None => mapping.lock()?,
            Some(backend) => {
                mapping.prefault(most_threads());
                // SAFETY: the mapping is new, and the pool keeps it until it has been unpinned.
                unsafe { backend.pin(slice(mapping.range())) }?;
            }
        }
        let node = mapping.node().or(node).unwrap_or(0);
        Ok(Arc::new(Region { mapping, node }))
    }

    /// # Safety
    /// `part` is free and pinned. It is all of `region`, unless this [is `mlock`](Self::is_mlock).
    pub unsafe fn unpin(&self, region: &Region, part: Range<usize>) -> Result<(), Error> {
        match &self.backend {
            // SAFETY: as the caller promises.
            None => unsafe { region.mapping.unlock(part) },
            // SAFETY: as the caller promises.
            Some(backend) => unsafe { backend.unpin(slice(part)) },
        }
    }
}

/// The pointer to a range of addresses in a region.
#[inline]
pub fn slice(range: Range<usize>) -> NonNull<[u8]> {
    let start = NonNull::new(ptr::with_exposed_provenance_mut(range.start));
    NonNull::slice_from_raw_parts(start.expect("nothing is mapped at zero"), range.len())
}
