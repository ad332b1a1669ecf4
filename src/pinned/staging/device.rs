//! The device's end of a copy.

use crate::pinned::error::Error;
use crate::pinned::stream::PinnedStream;
use bytemuck::Pod;
use std::marker::PhantomData;

/// Device memory that a copy can read: a [`DeviceRange`], or cudarc's `CudaSlice`, `CudaView` or
/// `CudaViewMut`. It cannot be implemented outside this crate.
pub trait DeviceSource<T: Pod>: Source<T> {}

/// Device memory that a copy can write: a [`DeviceRange`], or cudarc's `CudaSlice` or
/// `CudaViewMut`. It cannot be implemented outside this crate.
pub trait DeviceTarget<T: Pod>: Target<T> {}

/// An address on a device, and a length in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub(in crate::pinned) address: u64,
    pub(in crate::pinned) len: usize,
}

pub trait Source<T> {
    /// Runs `queue`. The span stays valid for the copies that it queues on `stream`.
    fn read_with<R>(
        &self,
        stream: &PinnedStream,
        queue: impl FnOnce(Span) -> Result<R, Error>,
    ) -> Result<R, Error>;
}

pub trait Target<T> {
    /// Runs `queue`. The span stays valid for the copies that it queues on `stream`.
    fn write_with<R>(
        &mut self,
        stream: &PinnedStream,
        queue: impl FnOnce(Span) -> Result<R, Error>,
    ) -> Result<R, Error>;
}

/// Values of type `T` at a raw device address.
#[derive(Debug)]
pub struct DeviceRange<T> {
    span: Span,
    values: PhantomData<fn() -> T>,
}

impl<T: Pod> DeviceRange<T> {
    /// Describes `len` values that start at `address`.
    ///
    /// # Safety
    /// Every stream that this is used with can read and write that memory, and may do so until the
    /// copy has completed, which can be after the call that queued it has returned.
    pub unsafe fn new(address: u64, len: usize) -> Self {
        let span = Span { address, len: len.saturating_mul(size_of::<T>()) };
        Self { span, values: PhantomData }
    }
}

impl<T: Pod> DeviceSource<T> for DeviceRange<T> {}
impl<T: Pod> DeviceTarget<T> for DeviceRange<T> {}

impl<T> Source<T> for DeviceRange<T> {
    fn read_with<R>(
        &self,
        _: &PinnedStream,
        queue: impl FnOnce(Span) -> Result<R, Error>,
    ) -> Result<R, Error> {
        queue(self.span)
    }
}

impl<T> Target<T> for DeviceRange<T> {
    fn write_with<R>(
        &mut self,
        _: &PinnedStream,
        queue: impl FnOnce(Span) -> Result<R, Error>,
    ) -> Result<R, Error> {
        queue(self.span)
    }
}
