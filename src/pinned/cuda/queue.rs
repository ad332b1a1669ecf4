//! A CUDA stream as a [`Stream`], and its events.

use super::driver::{self, Inside, check};
use crate::pinned::backend::{Event, Stream, StreamId};
use crate::pinned::error::{Error, bail};
use crate::pinned::sync::{Mutex, lock};
use cudarc::driver::sys::{self, CUevent, CUevent_flags, CUresult, CUstreamCaptureStatus};
use cudarc::driver::{CudaContext, CudaStream};
use std::mem::{self, ManuallyDrop};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::thread::{self, ThreadId};

/// `CU_STREAM_PER_THREAD`, which cudarc does not name.
const PER_THREAD: usize = 2;

/// The most events kept for reuse: more than a staged copy has in flight.
const SPARE_EVENTS: usize = 32;

pub struct Queue {
    stream: ManuallyDrop<Arc<CudaStream>>,
    events: Arc<Events>,
    id: StreamId,
    is_owned: bool,
    /// The one thread on which the handle means this stream, if it is the per-thread handle.
    thread: Option<ThreadId>,
}

impl Queue {
    pub fn new(stream: Arc<CudaStream>, is_owned: bool) -> Result<Self, Error> {
        driver::start()?;
        let (handle, context) = (stream.cu_stream(), stream.context().clone());
        // The default streams' handles refer to the current context.
        let _inside = Inside::new(&context)?;
        // A stream under capture does not tell its id.
        check_not_capturing(&stream)?;
        let mut owner = ptr::null_mut();
        let mut id = StreamId::new(context.ordinal() as u32, 0, 0);
        // SAFETY: the handles are valid, and each call writes one value.
        unsafe {
            check("cuStreamGetCtx", sys::cuStreamGetCtx(handle, &mut owner))?;
            check("cuCtxGetId", sys::cuCtxGetId(context.cu_ctx(), &mut id.context))?;
            check("cuStreamGetId", sys::cuStreamGetId(handle, &mut id.stream))?;
        }
        if owner != context.cu_ctx() {
            bail!(InvalidInput, "the stream belongs to another context; pass the one that made it");
        }
        let thread = (handle.addr() == PER_THREAD).then(|| thread::current().id());
        Ok(Self {
            stream: ManuallyDrop::new(stream),
            events: Arc::new(Events {
                context: ManuallyDrop::new(context),
                spare: Mutex::default(),
            }),
            id,
            is_owned: is_owned && thread.is_none(),
            thread,
        })
    }

    fn enter(&self) -> Result<Inside, Error> {
        if self.thread.is_some_and(|thread| thread != thread::current().id()) {
            bail!(
                InvalidInput,
                "this per-thread default stream belongs to another thread; call `cuda_stream` on \
                 each thread"
            );
        }
        Inside::new(self.stream.context())
    }
}

/// The stream's context must be current.
fn check_not_capturing(stream: &CudaStream) -> Result<(), Error> {
    let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    // SAFETY: the handle is valid, and the driver writes one status. For the legacy stream, it
    // reports a capture on any blocking stream as an error, and leaves that capture intact.
    check("cuStreamIsCapturing", unsafe {
        sys::cuStreamIsCapturing(stream.cu_stream(), &mut status)
    })?;
    match status {
        CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE => Ok(()),
        _ => Err(driver::capturing()),
    }
}

// SAFETY: `cuEventRecord` captures all that is on the stream, and the driver never repeats an id.
unsafe impl Stream for Queue {
    fn id(&self) -> StreamId {
        self.id
    }

    fn is_owned(&self) -> bool {
        self.is_owned
    }

    fn check(&self) -> Result<(), Error> {
        let _inside = self.enter()?;
        check_not_capturing(&self.stream)
    }

    fn record(&self) -> Result<Box<dyn Event>, Error> {
        let _inside = self.enter()?;
        check_not_capturing(&self.stream)?;
        let event = Recorded { handle: self.events.take()?, events: self.events.clone() };
        // SAFETY: both handles are valid, and of one context.
        check("cuEventRecord", unsafe {
            sys::cuEventRecord(event.handle.0, self.stream.cu_stream())
        })?;
        // If another thread began a capture just now, the event is part of it. To query such an
        // event breaks the capture in any mode.
        check_not_capturing(&self.stream)?;
        Ok(Box::new(event))
    }

    unsafe fn upload(&self, from: NonNull<[u8]>, to: u64) -> Result<(), Error> {
        let (_inside, stream) = (self.enter()?, self.stream.cu_stream());
        // SAFETY: as the caller promises.
        check("cuMemcpyHtoDAsync", unsafe {
            sys::cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), from.len(), stream)
        })
    }

    unsafe fn download(&self, from: u64, to: NonNull<[u8]>) -> Result<(), Error> {
        let (_inside, stream) = (self.enter()?, self.stream.cu_stream());
        // SAFETY: as the caller promises.
        check("cuMemcpyDtoHAsync", unsafe {
            sys::cuMemcpyDtoHAsync_v2(to.as_ptr().cast(), from, to.len(), stream)
        })
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // cudarc would leave the stream's context current on whichever thread this is.
        if let Ok(_inside) = Inside::new(&self.events.context) {
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.stream) };
        }
    }
}

#[derive(Clone, Copy)]
struct Handle(CUevent);

// SAFETY: the driver lets any thread use an event.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

/// One stream's idle events. Recording one again overwrites what it stood for.
struct Events {
    context: ManuallyDrop<Arc<CudaContext>>,
    spare: Mutex<Vec<Handle>>,
}

impl Events {
    fn take(&self) -> Result<Handle, Error> {
        if let Some(handle) = lock(&self.spare).pop() {
            return Ok(handle);
        }
        let _inside = Inside::relaxed(&self.context)?;
        let (mut handle, flags) = (ptr::null_mut(), CUevent_flags::CU_EVENT_DISABLE_TIMING as u32);
        // SAFETY: the driver writes one handle.
        check("cuEventCreate", unsafe { sys::cuEventCreate(&mut handle, flags) })?;
        Ok(Handle(handle))
    }

    /// # Safety
    /// The handles came from `take`, and are not used again.
    unsafe fn destroy(&self, handles: &[Handle]) {
        if let Ok(_inside) = Inside::relaxed(&self.context) {
            for handle in handles {
                // SAFETY: as the caller promises. The call does not wait for the event.
                unsafe { sys::cuEventDestroy_v2(handle.0) };
            }
        }
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        if driver::check_alive().is_ok() {
            let spare = mem::take(&mut *lock(&self.spare));
            // SAFETY: nothing else has the spare events, and the field is not used again.
            unsafe {
                self.destroy(&spare);
                ManuallyDrop::drop(&mut self.context);
            }
        }
    }
}

struct Recorded {
    handle: Handle,
    events: Arc<Events>,
}

// SAFETY: both calls succeed only when all the work that the event captured has completed.
unsafe impl Event for Recorded {
    fn is_done(&self) -> Result<bool, Error> {
        let _inside = Inside::relaxed(&self.events.context)?;
        // SAFETY: the handle is valid.
        match unsafe { sys::cuEventQuery(self.handle.0) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            result => check("cuEventQuery", result).map(|()| true),
        }
    }

    fn wait(&self) -> Result<(), Error> {
        let _inside = Inside::relaxed(&self.events.context)?;
        // SAFETY: the handle is valid.
        check("cuEventSynchronize", unsafe { sys::cuEventSynchronize(self.handle.0) })
    }
}

impl Drop for Recorded {
    fn drop(&mut self) {
        let mut spare = lock(&self.events.spare);
        if spare.len() < SPARE_EVENTS {
            return spare.push(self.handle);
        }
        drop(spare);
        // SAFETY: the handle is ours, and we are being dropped.
        unsafe { self.events.destroy(&[self.handle]) };
    }
}
