//! A device's stream, joined to a pool: releasing buffers behind its work.

use crate::pinned::backend::{Stream, StreamId, region};
use crate::pinned::error::Error;
use crate::pinned::lanes::lane::Position;
use crate::pinned::lanes::routes::Reach;
use crate::pinned::pool::central::{Block, Central, Route};
use crate::pinned::pool::{PinnedBuf, PinnedPool, local};
use std::any::Any;
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{fmt, mem};

/// A device's stream, joined to a [`PinnedPool`]. Make one for each stream and keep it.
///
/// Every copy fails with [`Capturing`](crate::pinned::ErrorKind::Capturing) while the stream is
/// captured into a graph. A buffer that was moved into a call that fails goes back to its pool, once
/// that is safe. Dropping this does not wait for the stream.
pub struct PinnedStream {
    /// What a back end keeps with the stream, until the last batch has been sealed.
    pub(in crate::pinned) link: Option<Box<dyn Any + Send + Sync>>,
    pub(in crate::pinned) device: Arc<dyn Stream>,
    pub(in crate::pinned) seat: Arc<Seat>,
    pub(in crate::pinned) id: StreamId,
    is_owned: bool,
    threads: OnceLock<usize>,
    // Last, so that the pool's end finds this stream gone.
    pub(in crate::pinned) pool: PinnedPool,
}

/// One user's hold on a stream's route in one pool.
pub(in crate::pinned) struct Seat {
    pub pool: Arc<Central>,
    pub route: Arc<Route>,
}

impl Seat {
    fn new(pool: &Arc<Central>, stream: &Arc<dyn Stream>) -> Result<Arc<Self>, Error> {
        pool.check_process()?;
        pool.reclaim(Reach::Unused, Duration::ZERO);
        Ok(Arc::new(Self { pool: pool.clone(), route: pool.routes.join(stream) }))
    }

    /// Moves what the device has done with into this thread's cache.
    pub fn recycle(&self) {
        self.route.lane.poll(false, |blocks| blocks.into_iter().for_each(local::free));
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        if self.pool.is_inherited() {
            return mem::forget((self.pool.clone(), self.route.clone()));
        }
        self.route.leave();
        self.pool.reclaim(Reach::Unused, Duration::ZERO);
        self.pool.drain_if_closed();
    }
}

impl PinnedPool {
    /// Joins a device's stream to this pool, for releases and copies.
    ///
    /// # Errors
    /// In a forked child.
    pub fn stream(&self, stream: impl Stream) -> Result<PinnedStream, Error> {
        PinnedStream::new(self, Arc::new(stream))
    }
}

impl PinnedStream {
    pub(in crate::pinned) fn new(
        pool: &PinnedPool,
        device: Arc<dyn Stream>,
    ) -> Result<Self, Error> {
        Ok(Self {
            seat: Seat::new(pool.central(), &device)?,
            id: device.id(),
            link: None,
            is_owned: device.is_owned(),
            threads: OnceLock::new(),
            pool: pool.clone(),
            device,
        })
    }

    /// Gives `buffer` back once the work now on this stream is done, and does not wait for that.
    ///
    /// This is for a buffer whose address you gave to the device yourself. Small buffers gather
    /// until one event covers a batch of them, or until the pool needs their memory.
    ///
    /// # Errors
    /// If the stream is being captured or the device fails. The buffer is then held back until a
    /// later event on this stream has completed. Only the first and the last release of a batch
    /// call the device, and so can fail.
    pub fn release(&self, buffer: PinnedBuf) -> Result<(), Error> {
        self.seat.pool.check_process()?;
        // While it is still a buffer, whose drop leaves an inherited pool alone.
        buffer.block().map_or(Ok(()), |block| block.pool.check_process())?;
        // From here on, an early return leaks the block rather than let it be reused too soon.
        let Some(mut block) = buffer.into_block() else {
            return self.device.check();
        };
        if !block.uses.leave_to(self.id) {
            return self.release_shared(block);
        }
        let foreign_seat = self.foreign_seat(&block)?;
        if self.put_behind(foreign_seat.as_deref(), block)? == Position::First {
            self.device.check().inspect_err(|_| self.seat.route.lane.restart())?;
        }
        Ok(())
    }

    /// Releases a block that other streams are using too.
    #[cold]
    fn release_shared(&self, mut block: Block) -> Result<(), Error> {
        let recorded = self.device.record().map(|event| block.uses.add(self.id, event));
        match recorded.is_ok() || block.pool.pinner.has_fence {
            true => Central::set_aside(block),
            false => mem::forget(block),
        }
        recorded
    }

    /// Fails unless the stream can take work.
    pub(in crate::pinned) fn check(&self) -> Result<(), Error> {
        self.seat.pool.check_process()?;
        self.device.check()
    }

    /// This stream's seat in the pool of `block`, if that is another pool.
    pub(in crate::pinned) fn foreign_seat(
        &self,
        block: &Block,
    ) -> Result<Option<Arc<Seat>>, Error> {
        let is_foreign = !Arc::ptr_eq(&block.pool, &self.seat.pool);
        is_foreign.then(|| Seat::new(&block.pool, &self.device)).transpose()
    }

    pub(in crate::pinned) fn put_behind(
        &self,
        foreign_seat: Option<&Seat>,
        block: Block,
    ) -> Result<Position, Error> {
        let seat = foreign_seat.unwrap_or(&self.seat);
        let position = seat.route.lane.push(block);
        if position != Position::Last && self.is_owned && foreign_seat.is_none() {
            return Ok(position);
        }
        // Older batches first: the new one cannot have completed yet.
        seat.recycle();
        let lane = &seat.route.lane;
        lane.seal(&*self.device).map(|()| Position::Last).inspect_err(|_| lane.restart())
    }

    /// How many threads a staged copy may use. Asking the system takes too long to do each time.
    pub(in crate::pinned) fn threads(&self) -> usize {
        *self.threads.get_or_init(region::most_threads)
    }
}

impl Drop for PinnedStream {
    fn drop(&mut self) {
        if self.seat.pool.is_inherited() {
            // Destroying the stream would call the driver.
            return mem::forget((self.link.take(), self.device.clone()));
        }
        // After a failure, the route tries again if it owns the stream.
        let _ = self.seat.route.lane.seal(&*self.device);
    }
}

impl fmt::Debug for PinnedStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PinnedStream").field("id", &self.id).finish_non_exhaustive()
    }
}
