//! What surrounds every call to the CUDA driver: loading it, knowing when it is dead, and leaving
//! the calling thread's context and capture mode as they were.

use crate::pinned::backend::host;
use crate::pinned::error::{Error, ErrorKind, bail};
use cudarc::driver::CudaContext;
use cudarc::driver::sys::{self, CUresult, CUstreamCaptureMode};
use std::marker::PhantomData;
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

/// CUDA 12.0 brought `cuStreamGetId` and `cuCtxGetId`. cudarc panics on a missing function.
const OLDEST_VERSION: i32 = 12_000;

/// The fork generation of the process that started the driver.
static STARTED: OnceLock<u32> = OnceLock::new();

/// Set at exit, before the driver's own handlers take it down.
static EXITING: AtomicBool = AtomicBool::new(false);

/// Loads and initialises the driver.
pub fn start() -> Result<(), Error> {
    if STARTED.get().is_some() {
        return check_alive();
    }
    host::prepare()?;
    // SAFETY: this loads the driver's library, as any use of CUDA must.
    if !unsafe { sys::is_culib_present() } {
        bail!(
            NoDriver,
            "no CUDA driver was found (libcuda.so.1); install NVIDIA's driver, put its directory \
             in LD_LIBRARY_PATH, or start the container with `--gpus all`"
        );
    }
    let mut version = 0;
    // SAFETY: the driver writes one integer, and need not be initialised for that.
    check("cuDriverGetVersion", unsafe { sys::cuDriverGetVersion(&mut version) })?;
    if version < OLDEST_VERSION {
        let (major, minor) = (version / 1000, version % 1000 / 10);
        bail!(NoDriver, "the driver supports CUDA {major}.{minor}; upgrade it to 12.0 or later");
    }
    // SAFETY: the flags must be zero, and they are.
    check("cuInit", unsafe { sys::cuInit(0) })?;
    STARTED.get_or_init(|| {
        extern "C" fn exiting() {
            EXITING.store(true, Relaxed);
        }
        host::at_exit(exiting);
        host::generation()
    });
    Ok(())
}

/// Fails where the driver must not be called.
pub fn check_alive() -> Result<(), Error> {
    if STARTED.get() != Some(&host::generation()) {
        bail!(Forked, "CUDA was started before this process was forked; use spawn instead of fork");
    } else if EXITING.load(Relaxed) {
        bail!(Device, "the process is exiting, and the CUDA driver with it");
    }
    Ok(())
}

pub fn check(call: &str, result: CUresult) -> Result<(), Error> {
    match result {
        CUresult::CUDA_SUCCESS => Ok(()),
        _ => Err(failure(call, result)),
    }
}

pub fn failure(call: &str, result: CUresult) -> Error {
    let (kind, cure) = match result {
        CUresult::CUDA_ERROR_NO_DEVICE | CUresult::CUDA_ERROR_INVALID_DEVICE => {
            (ErrorKind::NoDevice, "no GPU is visible; check `nvidia-smi` and CUDA_VISIBLE_DEVICES")
        }
        CUresult::CUDA_ERROR_STUB_LIBRARY => {
            (ErrorKind::NoDriver, "take the toolkit's `stubs` directory out of LD_LIBRARY_PATH")
        }
        CUresult::CUDA_ERROR_SYSTEM_DRIVER_MISMATCH
        | CUresult::CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE => {
            (ErrorKind::NoDriver, "libcuda and the kernel module differ; reboot or reinstall")
        }
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
            (ErrorKind::OutOfMemory, "lower `max_size`, or free other pinned or device memory")
        }
        CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT
        | CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
        | CUresult::CUDA_ERROR_CAPTURED_EVENT => return capturing(),
        _ => (ErrorKind::Device, "the cause may lie in earlier work on this GPU"),
    };
    Error::new(kind, format!("{call} failed with {result:?}: {cure}"))
}

pub fn capturing() -> Error {
    let message = "the stream is under graph capture, and a graph would go on using a buffer \
                   after the pool had reused it; copy before or after the capture, or keep the \
                   buffer for as long as the graph";
    Error::new(ErrorKind::Capturing, message)
}

/// While this lives, a context is current on this thread.
pub struct Inside {
    pushed: bool,
    /// The capture mode to go back to.
    mode: Option<CUstreamCaptureMode>,
    this_thread: PhantomData<*const ()>,
}

impl Inside {
    pub fn new(context: &CudaContext) -> Result<Self, Error> {
        check_alive()?;
        let mut current = ptr::null_mut();
        // SAFETY: the driver writes one handle.
        check("cuCtxGetCurrent", unsafe { sys::cuCtxGetCurrent(&mut current) })?;
        let pushed = current != context.cu_ctx();
        if pushed {
            // SAFETY: a `CudaContext` keeps its handle valid.
            check("cuCtxPushCurrent", unsafe { sys::cuCtxPushCurrent_v2(context.cu_ctx()) })?;
        }
        Ok(Self { pushed, mode: None, this_thread: PhantomData })
    }

    /// Also allows the calls, such as `cuEventQuery`, that would otherwise break a capture that is
    /// under way on this thread or another. Ours never concern the captured work.
    pub fn relaxed(context: &CudaContext) -> Result<Self, Error> {
        let mut inside = Self::new(context)?;
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the driver reads one mode and writes another.
        check("cuThreadExchangeStreamCaptureMode", unsafe {
            sys::cuThreadExchangeStreamCaptureMode(&mut mode)
        })?;
        inside.mode = Some(mode);
        Ok(inside)
    }
}

impl Drop for Inside {
    fn drop(&mut self) {
        if let Some(mode) = &mut self.mode {
            // SAFETY: as in `relaxed`.
            unsafe { sys::cuThreadExchangeStreamCaptureMode(mode) };
        }
        if self.pushed {
            // SAFETY: this undoes our own push, and the driver writes one handle.
            unsafe { sys::cuCtxPopCurrent_v2(&mut ptr::null_mut()) };
        }
    }
}
