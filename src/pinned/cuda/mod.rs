//! The CUDA back end, and CUDA streams. `driver` makes the calls.
//!
//! None of this has run on hardware.

use crate::pinned::backend::{Backend, host};
use crate::pinned::error::{Error, bail};
use crate::pinned::pool::PinnedPool;
use crate::pinned::staging::device::{Source, Span, Target};
use crate::pinned::staging::{DeviceSource, DeviceTarget};
use crate::pinned::stream::PinnedStream;
use bytemuck::Pod;
use cudarc::driver::{
    CudaContext, CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut,
    DeviceSlice, sys,
};
use driver::{Inside, check};
use queue::Queue;
use std::ffi::CStr;
use std::ptr::NonNull;
use std::sync::Arc;

mod driver;
mod queue;

/// The back end that registers regions with CUDA, on the node nearest to one GPU.
///
/// The regions count as pinned for every GPU, so one pool can serve them all. The driver is loaded
/// at run time, and must support CUDA 12.0. **This has not run on hardware.**
///
/// ```no_run
/// use numaheap::pinned::{Cuda, PinnedPool};
///
/// let gpu = Cuda::new(0)?;
/// let stream = gpu.context().new_stream()?;
/// let mut on_device = stream.alloc_zeros::<f32>(1 << 20)?;
///
/// let pool = PinnedPool::builder().backend(gpu).build()?;
/// let copies = pool.cuda_stream(&stream)?;
/// let mut values = vec![1.0_f32; 1 << 20];
/// copies.upload(&values, &mut on_device)?;
/// copies.download(&on_device, &mut values)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Cuda {
    context: Arc<CudaContext>,
    node: Option<u32>,
}

impl Cuda {
    /// Loads the driver and takes the primary context of GPU number `device`, which is the one
    /// that the CUDA runtime uses. That context becomes current on this thread.
    ///
    /// # Errors
    /// [`NoDriver`](crate::pinned::ErrorKind::NoDriver) where cudarc itself would panic, and
    /// [`NoDevice`](crate::pinned::ErrorKind::NoDevice).
    pub fn new(device: usize) -> Result<Self, Error> {
        driver::start()?;
        let mut count = 0;
        // SAFETY: the driver writes one integer.
        check("cuDeviceGetCount", unsafe { sys::cuDeviceGetCount(&mut count) })?;
        if device >= count as usize {
            bail!(
                NoDevice,
                "there is no GPU {device}: the driver shows {count}, numbered from 0; check \
                 `nvidia-smi` and CUDA_VISIBLE_DEVICES"
            );
        }
        let context = CudaContext::new(device);
        Self::with_context(&context.map_err(|it| driver::failure("opening the GPU", it.0))?)
    }

    /// Uses a context that the program has already.
    ///
    /// # Errors
    /// If the driver is too old, or fails.
    pub fn with_context(context: &Arc<CudaContext>) -> Result<Self, Error> {
        driver::start()?;
        // The documentation asks for 13 bytes; a wider domain takes four more.
        let mut name = [0_u8; 32];
        // SAFETY: the driver writes no more than the length that it is given.
        check("cuDeviceGetPCIBusId", unsafe {
            sys::cuDeviceGetPCIBusId(name.as_mut_ptr().cast(), 32, context.cu_device())
        })?;
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default();
        let node = host::node_of_pci_device(&name.to_string_lossy());
        Ok(Self { context: context.clone(), node })
    }

    /// The context, for making streams and device memory.
    pub fn context(&self) -> &Arc<CudaContext> {
        &self.context
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        // Releasing the context calls the driver.
        if driver::check_alive().is_err() {
            std::mem::forget(self.context.clone());
        }
    }
}

// SAFETY: registering leaves the contents and the mapping alone, and unregistering ends it.
unsafe impl Backend for Cuda {
    unsafe fn pin(&self, region: NonNull<[u8]>) -> Result<(), Error> {
        let _inside = Inside::relaxed(&self.context)?;
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the caller keeps the region mapped while it is registered.
        check("cuMemHostRegister", unsafe {
            sys::cuMemHostRegister_v2(region.as_ptr().cast(), region.len(), flags)
        })
    }

    unsafe fn unpin(&self, region: NonNull<[u8]>) -> Result<(), Error> {
        let _inside = Inside::relaxed(&self.context)?;
        // SAFETY: the caller passes the address that was registered, and no copy uses it.
        check("cuMemHostUnregister", unsafe { sys::cuMemHostUnregister(region.as_ptr().cast()) })
    }

    fn node(&self) -> Option<u32> {
        self.node
    }
}

impl PinnedPool {
    /// Joins a cudarc stream of any GPU to this pool, the default streams included.
    ///
    /// The per-thread default stream means that of the calling thread, and the result refuses
    /// work on any other. The pool keeps a clone of `stream` until its buffers are back, so a
    /// borrowed handle belongs in [`raw_cuda_stream`](Self::raw_cuda_stream) instead.
    ///
    /// # Errors
    /// If the stream is being captured, or the driver fails.
    pub fn cuda_stream(&self, stream: &Arc<CudaStream>) -> Result<PinnedStream, Error> {
        self.join_cuda(stream.clone(), true)
    }

    /// Like [`cuda_stream`](Self::cuda_stream), for a handle from other code, such as a
    /// `cudaStream_t`. Null and `CU_STREAM_LEGACY` name the legacy default stream of `context`.
    ///
    /// The pool cannot keep such a stream alive, so it records an event for every release. If
    /// that fails, and still fails when the result is dropped, the buffer is leaked.
    ///
    /// # Errors
    /// As for `cuda_stream`, and if the stream belongs to another context.
    ///
    /// # Safety
    /// `handle` stays valid until the result has been dropped. cudarc does not know of the stream,
    /// so the caller orders the copies against other uses of a cudarc slice, its drop included.
    pub unsafe fn raw_cuda_stream(
        &self,
        context: &Arc<CudaContext>,
        handle: sys::CUstream,
    ) -> Result<PinnedStream, Error> {
        // SAFETY: a stream that is not owned is used only by the `PinnedStream` itself.
        self.join_cuda(unsafe { context.wrap_borrowed_stream(handle) }, false)
    }

    fn join_cuda(&self, stream: Arc<CudaStream>, is_owned: bool) -> Result<PinnedStream, Error> {
        if let Err(error) = self.central().check_process() {
            std::mem::forget(stream);
            return Err(error);
        }
        let mut joined = self.stream(Queue::new(stream.clone(), is_owned)?)?;
        joined.cudarc = Some(stream);
        Ok(joined)
    }
}

/// The cudarc stream behind `stream`, if it can order its work against `slice`.
fn stream_for<'a, T>(
    stream: &'a PinnedStream,
    slice: &impl DeviceSlice<T>,
) -> Result<&'a CudaStream, Error> {
    match &stream.cudarc {
        Some(stream) if stream.context() == slice.stream().context() => Ok(stream),
        _ => bail!(InvalidInput, "a slice needs a CUDA stream of the context that allocated it"),
    }
}

/// Fails if cudarc could not make the stream wait for a slice's earlier users.
fn check_ordered(stream: &CudaStream) -> Result<(), Error> {
    stream.context().check_err().map_err(|it| driver::failure("an earlier call of cudarc's", it.0))
}

// cudarc's `DevicePtr` is a safe trait that anyone may implement, so only its own types are trusted.
macro_rules! sources {
    ($($slice:ty),+) => {$(
        impl<T: Pod> DeviceSource<T> for $slice {}

        impl<T> Source<T> for $slice {
            fn read_with<R>(
                &self,
                stream: &PinnedStream,
                queue: impl FnOnce(Span) -> Result<R, Error>,
            ) -> Result<R, Error> {
                let stream = stream_for(stream, self)?;
                let _inside = Inside::new(stream.context())?;
                let (address, _records_the_read) = self.device_ptr(stream);
                check_ordered(stream)?;
                queue(Span { address, len: self.num_bytes() })
            }
        }
    )+};
}

macro_rules! targets {
    ($($slice:ty),+) => {$(
        impl<T: Pod> DeviceTarget<T> for $slice {}

        impl<T> Target<T> for $slice {
            fn write_with<R>(
                &mut self,
                stream: &PinnedStream,
                queue: impl FnOnce(Span) -> Result<R, Error>,
            ) -> Result<R, Error> {
                let (stream, len) = (stream_for(stream, self)?, self.num_bytes());
                let _inside = Inside::new(stream.context())?;
                let (address, _records_the_write) = self.device_ptr_mut(stream);
                check_ordered(stream)?;
                queue(Span { address, len })
            }
        }
    )+};
}

sources!(CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>);
targets!(CudaSlice<T>, CudaViewMut<'_, T>);
