//! A pool's regions, for a program that registers them with io_uring or a network card.

use super::central::Central;
use crate::pinned::backend::region::{self, Region};
use crate::pinned::sync::lock;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::{fmt, mem};

/// The regions that a pool had when [`regions`](super::PinnedPool::regions) was called.
///
/// While this lives, no part of them is unpinned, whether by a trim, by decay or at the pool's end.
/// Keep it for as long as they are registered: the kernel would go on using the old pages.
pub struct Regions {
    /// By address.
    regions: Vec<(Range<usize>, Arc<Region>)>,
    pool: Arc<Central>,
}

impl Regions {
    pub(super) fn hold(pool: &Arc<Central>) -> Self {
        let state = lock(&pool.state);
        let hold = |(range, region): (_, &Arc<Region>)| {
            region.holds.fetch_add(1, Relaxed);
            (range, region.clone())
        };
        Self { regions: state.space.regions().map(hold).collect(), pool: pool.clone() }
    }

    /// The address and length of each region. Their bytes belong to the pool and its buffers.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = NonNull<[u8]>> {
        self.regions.iter().map(|(range, _)| region::slice(range.clone()))
    }

    /// Which region holds `bytes`, as io_uring's `buf_index`. None if they lie in a later one.
    pub fn index_of(&self, bytes: &[u8]) -> Option<usize> {
        let start = bytes.as_ptr().addr();
        let index = self.regions.partition_point(|(range, _)| range.end <= start);
        let (range, _) = self.regions.get(index)?;
        (range.start <= start && start + bytes.len() <= range.end).then_some(index)
    }
}

impl Drop for Regions {
    fn drop(&mut self) {
        if self.pool.is_inherited() {
            return mem::forget((mem::take(&mut self.regions), self.pool.clone()));
        }
        let state = lock(&self.pool.state);
        for (_, region) in &self.regions {
            region.holds.fetch_sub(1, Relaxed);
        }
        self.pool.note_free(state);
    }
}

impl fmt::Debug for Regions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}
