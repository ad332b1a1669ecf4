//! The handle that programs hold.

use super::central::Central;
use super::{PinnedBuf, PoolStats, cache, size};
use crate::pinned::error::Error;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, mem};

/// A pool of pinned host memory. Clones share one pool, and so may any number of threads.
///
/// Buffers may outlive it. Dropping the last clone, or the last of its streams, trims the pool;
/// the rest is unpinned after its buffers have come back.
#[derive(Clone)]
pub struct PinnedPool(Arc<Handle>);

/// Blocks keep [`Central`] alive too, so the pool's end is counted apart from it.
struct Handle(Arc<Central>);

impl PinnedPool {
    pub(in crate::pinned) fn new(central: Central) -> Self {
        Self(Arc::new(Handle(Arc::new(central))))
    }

    #[inline]
    pub(in crate::pinned) fn central(&self) -> &Arc<Central> {
        &self.0.0
    }

    /// Takes a buffer of `len` bytes. They hold zeroes, or whatever an earlier buffer left there.
    ///
    /// At the maximum it unpins free regions if that makes room, which can wait for the device.
    ///
    /// # Errors
    /// [`Exhausted`](crate::pinned::ErrorKind::Exhausted) at the maximum; otherwise whatever kept the
    /// memory from being pinned, such as [`LockLimit`](crate::pinned::ErrorKind::LockLimit).
    #[inline]
    pub fn alloc(&self, len: usize) -> Result<PinnedBuf, Error> {
        self.alloc_timeout(len, Duration::ZERO)
    }

    /// Like [`alloc`](Self::alloc), but at the maximum it waits for buffers to come back.
    ///
    /// The time-out does not interrupt a back end that is pinning or unpinning.
    ///
    /// # Errors
    /// As for `alloc`, once `timeout` has passed. A request above the maximum fails at once.
    #[inline]
    pub fn alloc_timeout(&self, len: usize, timeout: Duration) -> Result<PinnedBuf, Error> {
        let pool = self.central();
        if !pool.is_inherited()
            && let Some(block) = size::block(len, pool.page).and_then(|it| cache::take(pool, it))
        {
            return Ok(PinnedBuf::new(block, len));
        }
        if len == 0 {
            return Ok(PinnedBuf::EMPTY);
        }
        pool.take(len, timeout).map(|block| PinnedBuf::new(block, len))
    }

    /// Unpins all that is free: in any thread's cache, and behind streams whose work is done.
    ///
    /// A back end unpins whole regions only, and may wait for the device to do so. `mlock` also
    /// gives up free stretches of 256 KiB or more between buffers.
    pub fn trim(&self) {
        if !self.central().is_inherited() {
            self.central().trim();
        }
    }

    /// Reads the counters, without calling the device. In a forked child they are all zero.
    pub fn stats(&self) -> PoolStats {
        match self.central() {
            pool if pool.is_inherited() => PoolStats::default(),
            pool => pool.stats(),
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.0.is_inherited() {
            return mem::forget(self.0.clone());
        }
        self.0.close();
        if let Some(central) = Arc::get_mut(&mut self.0) {
            central.finish();
        }
    }
}

impl fmt::Debug for PinnedPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PinnedPool").field(&self.stats()).finish()
    }
}
