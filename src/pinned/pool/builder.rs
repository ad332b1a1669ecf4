//! A pool's settings.

use super::PinnedPool;
use super::central::{Central, Limits};
use crate::pinned::backend::region::Pinner;
use crate::pinned::backend::{Backend, host};
use crate::pinned::error::{Bytes, Error, bail};
use std::fmt;

/// The settings for a [`PinnedPool`]. Sizes are in bytes, and are rounded up to whole pages.
#[derive(Default)]
#[must_use]
pub struct PoolBuilder {
    initial: usize,
    max: Option<usize>,
    low: usize,
    target: usize,
    node: Option<u32>,
    backend: Option<Box<dyn Backend>>,
}

impl PinnedPool {
    /// Starts on the settings for a pool.
    pub fn builder() -> PoolBuilder {
        PoolBuilder::default()
    }
}

impl PoolBuilder {
    /// How much the first allocation pins, as one region. By default it pins what it needs, as it
    /// also does if the system refuses this much.
    pub fn initial_size(mut self, bytes: usize) -> Self {
        self.initial = bytes;
        self
    }

    /// The most that is ever pinned. The default is half of the memory that the process may use.
    pub fn max_size(mut self, bytes: usize) -> Self {
        self.max = Some(bytes);
        self
    }

    /// Keeps memory ready: when an allocation leaves less than `low` free, another thread pins
    /// until `target` is free. By default nothing is pinned ahead of need.
    pub fn marks(mut self, low: usize, target: usize) -> Self {
        (self.low, self.target) = (low, target);
        self
    }

    /// The NUMA node to take memory from, while it has some.
    ///
    /// By default a policy from `numactl` decides; failing that, the node nearest to the back
    /// end's device; failing that, the node of the thread that makes the pool grow.
    pub fn node(mut self, node: u32) -> Self {
        self.node = Some(node);
        self
    }

    /// Pins through `backend` instead of with `mlock`.
    pub fn backend(mut self, backend: impl Backend) -> Self {
        self.backend = Some(Box::new(backend));
        self
    }

    /// Makes the pool, which pins nothing yet.
    ///
    /// # Errors
    /// If the sizes contradict each other, the node has no memory, or the system is not Linux.
    pub fn build(self) -> Result<PinnedPool, Error> {
        host::prepare()?;
        self.node.map_or(Ok(()), host::check_node)?;
        let default = || host::memory_limit() / 2;
        let max = self.max.unwrap_or_else(|| default().max(self.initial).max(self.target));
        if max == 0 {
            bail!(InvalidInput, "a pinned pool's `max_size` must be more than zero");
        }
        for (name, size, bound_name, bound) in [
            ("`initial_size`", self.initial, "`max_size`", max),
            ("the low mark", self.low, "the target mark", self.target),
            ("the target mark", self.target, "`max_size`", max),
        ] {
            if size > bound {
                let (size, bound) = (Bytes(size), Bytes(bound));
                bail!(InvalidInput, "{name} of {size} is more than {bound_name} of {bound}");
            }
        }
        // No slice is longer than `isize::MAX`, which also keeps later sums from overflowing.
        let pages =
            |bytes: usize| bytes.min(isize::MAX as usize).next_multiple_of(host::page_size());
        let [initial, max, low, target] = [self.initial, max, self.low, self.target].map(pages);
        let pinner = Pinner { backend: self.backend, node: self.node };
        Ok(PinnedPool::new(Central::new(Limits { initial, max, low, target }, pinner)))
    }
}

impl fmt::Debug for PoolBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PoolBuilder")
            .field("initial_size", &self.initial)
            .field("max_size", &self.max)
            .field("marks", &(self.low, self.target))
            .field("node", &self.node)
            .finish_non_exhaustive()
    }
}
