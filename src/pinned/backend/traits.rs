//! The traits through which the pool reaches a device.

use crate::pinned::error::Error;
use std::ptr::NonNull;

/// A way to pin memory, other than the default `mlock`.
///
/// The pool maps, places and prefaults each region, and then hands it to the back end. It holds no
/// lock during these calls, and makes none in a forked child or while a buffer is dropped.
///
/// # Safety
/// An implementation leaves the region mapped and writable, and does not touch its bytes. When
/// `pin` fails or `unpin` succeeds, it keeps no hold on the region, which is then unmapped.
pub unsafe trait Backend: Send + Sync + 'static {
    /// Pins a region, which starts and ends on page boundaries.
    ///
    /// # Safety
    /// The region is not pinned yet, and stays mapped until `unpin` has succeeded.
    unsafe fn pin(&self, region: NonNull<[u8]>) -> Result<(), Error>;

    /// Unpins a region, and may wait for the device. After a failure the region is still in use.
    ///
    /// # Safety
    /// The region is exactly one that `pin` accepted, and no copy is using it.
    unsafe fn unpin(&self, region: NonNull<[u8]>) -> Result<(), Error>;

    /// The NUMA node nearest to the device, if that is known.
    fn node(&self) -> Option<u32> {
        None
    }

    /// Whether this back end has a [`fence`](Self::fence). Say so if a program can queue a copy
    /// of a buffer without the pool's knowing. Dropped buffers then wait for the next fence.
    fn has_fence(&self) -> bool {
        false
    }

    /// Waits for all the work that has been queued so far, on every stream that can reach a region.
    fn fence(&self) -> Result<(), Error> {
        Ok(())
    }
}

/// A queue of work that a device carries out in order.
///
/// No method waits for the device.
///
/// # Safety
/// An [`Event`] from `record` completes only after all the work that was queued earlier, through
/// any value with the same [`StreamId`]. A copy touches no host memory but the range it was given.
pub unsafe trait Stream: Send + Sync + 'static {
    /// Tells this stream from every other that the program has had.
    fn id(&self) -> StreamId;

    /// Whether this value keeps the stream alive, and `record` works from any thread.
    ///
    /// If so, the pool keeps the value for as long as it needs, and one event covers a batch of
    /// buffers. If not, each release records an event at once. Where the back end has a
    /// [`fence`](Backend::fence), `record` may instead fail whenever it cannot reach the stream.
    fn is_owned(&self) -> bool;

    /// Fails if the stream cannot take work now, as during graph capture.
    fn check(&self) -> Result<(), Error>;

    /// Marks the end of the work queued so far. It fails whenever `check` would.
    fn record(&self) -> Result<Box<dyn Event>, Error>;

    /// Queues a copy of `from` to the device address `to`.
    ///
    /// # Safety
    /// Both ranges stay valid, and `from` unchanged, until a later event has completed.
    unsafe fn upload(&self, from: NonNull<[u8]>, to: u64) -> Result<(), Error>;

    /// Queues a copy from the device address `from` that fills `to`.
    ///
    /// # Safety
    /// Both ranges stay valid, and `to` untouched, until a later event has completed.
    unsafe fn download(&self, from: u64, to: NonNull<[u8]>) -> Result<(), Error>;
}

/// A point in a [`Stream`]. It may outlive the stream, and dropping it does not wait.
///
/// # Safety
/// Once a method has reported completion, the work before this point has ended, and what it wrote
/// is visible to the calling thread.
pub unsafe trait Event: Send + Sync + 'static {
    /// Whether the stream has passed this point. It does not wait.
    fn is_done(&self) -> Result<bool, Error>;

    /// Waits until the stream has passed this point.
    fn wait(&self) -> Result<(), Error>;
}

/// The identity of a [`Stream`]. A handle is not one, since drivers reuse handles.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Debug)]
#[non_exhaustive]
pub struct StreamId {
    /// The device that the stream's copies are counted for.
    pub device: u32,
    /// The context that the stream belongs to.
    pub context: u64,
    /// A number that no other stream of that context has had.
    pub stream: u64,
}

impl StreamId {
    /// Puts an identity together.
    pub const fn new(device: u32, context: u64, stream: u64) -> Self {
        Self { device, context, stream }
    }
}
