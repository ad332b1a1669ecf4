//! Who holds a buffer while a copy may be using it.
//!
//! Before a copy is queued its buffer becomes a [`Loan`], which ends in one of three ways: the
//! buffer is taken back after the copy, it moves into a [`Transfer`], or it goes behind the stream.
//! Errors and panics take the third.

use super::PinnedStream;
use super::joined::Seat;
use crate::pinned::error::Error;
use crate::pinned::lanes::lane::Marker;
use crate::pinned::pool::PinnedBuf;
use crate::pinned::pool::stats::Direction;
use std::ptr::NonNull;
use std::sync::Arc;
use std::{fmt, mem, thread};

/// A buffer that copies on one stream may be using.
pub(in crate::pinned) struct Loan<'a> {
    stream: &'a PinnedStream,
    foreign_seat: Option<Arc<Seat>>,
    buffer: PinnedBuf,
}

impl<'a> Loan<'a> {
    pub fn new(stream: &'a PinnedStream, mut buffer: PinnedBuf) -> Result<Self, Error> {
        let foreign_seat = buffer.block().map_or(Ok(None), |block| stream.foreign_seat(block))?;
        buffer.finish_uses()?;
        Ok(Self { stream, foreign_seat, buffer })
    }

    pub fn bytes(&self) -> NonNull<[u8]> {
        self.buffer.raw()
    }

    /// Counts a copy that went through this buffer.
    pub fn count(&self, direction: Direction, bytes: usize) {
        if let Some(block) = self.buffer.block().filter(|_| bytes > 0) {
            let ledger = &self.stream.seat.pool.ledger;
            ledger.add((block.node, self.stream.id.device), direction, bytes);
        }
    }

    /// # Safety
    /// Every copy that used the buffer has completed.
    pub unsafe fn into_buffer(mut self) -> PinnedBuf {
        self.take()
    }

    pub fn into_transfer(mut self) -> Result<Transfer, Error> {
        let marker = self.seat().route.lane.mark(&*self.stream.device)?;
        Ok(Transfer { seat: self.seat().clone(), marker, buffer: self.take() })
    }

    pub fn release(mut self) -> Result<(), Error> {
        self.put_behind()
    }

    fn put_behind(&mut self) -> Result<(), Error> {
        let block = self.take().into_block();
        let seat = self.foreign_seat.as_deref();
        block.map_or(Ok(()), |block| self.stream.put_behind(seat, block).map(drop))
    }

    fn take(&mut self) -> PinnedBuf {
        mem::replace(&mut self.buffer, PinnedBuf::EMPTY)
    }

    fn seat(&self) -> &Arc<Seat> {
        self.foreign_seat.as_ref().unwrap_or(&self.stream.seat)
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        if !thread::panicking() {
            // A buffer is still here only when the caller is about to hear of an earlier error.
            let _ = self.put_behind();
        } else if let Some(block) = self.take().into_block() {
            self.seat().route.lane.push(block);
        }
    }
}

/// A copy in flight, and the buffer that it is using.
///
/// [`wait`](Self::wait) gives the buffer back. Dropping this does not wait: the buffer goes to its
/// pool when the copy is done. Forgetting it leaks the buffer, so nothing can reach it early.
pub struct Transfer {
    buffer: PinnedBuf,
    marker: Marker,
    seat: Arc<Seat>,
}

impl Transfer {
    /// Whether the copy has ended, so that [`wait`](Self::wait) would return at once.
    ///
    /// # Errors
    /// If the device fails.
    pub fn is_done(&self) -> Result<bool, Error> {
        self.seat.pool.check_process()?;
        self.marker.event.is_done()
    }

    /// Waits for the copy, from any thread, and gives its buffer back.
    ///
    /// # Errors
    /// If the device fails.
    pub fn wait(mut self) -> Result<PinnedBuf, Error> {
        self.seat.pool.check_process()?;
        self.marker.event.wait()?;
        Ok(mem::replace(&mut self.buffer, PinnedBuf::EMPTY))
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        let block = mem::replace(&mut self.buffer, PinnedBuf::EMPTY).into_block();
        if self.seat.pool.is_inherited() {
            return mem::forget((block, self.marker.clone()));
        }
        if let Some(block) = block {
            self.seat.route.lane.push_behind(self.marker.clone(), block);
            self.seat.recycle();
        }
    }
}

impl fmt::Debug for Transfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer").field("buffer", &self.buffer).finish_non_exhaustive()
    }
}
