//! The pinned pool and its buffers. Each object owns a handle, which is valid until its drop.

use crate::library::{Handle, check, failure, figures, library};
use core::ffi::c_int;
use core::ptr::with_exposed_provenance_mut;
use pyo3::ffi;
use pyo3::prelude::*;

#[pyclass(frozen, module = "numaheap._native")]
pub struct Pool(Handle);

#[pymethods]
impl Pool {
    #[new]
    fn new(py: Python<'_>, max_size: usize, node: c_int, gpu: c_int) -> PyResult<Self> {
        let create = library().numaheap_pool_create()?;
        // SAFETY: the library checks its arguments.
        py.detach(|| unsafe { create(max_size, node, gpu) }.ok_or_else(failure)).map(Self)
    }

    fn alloc(&self, py: Python<'_>, size: usize, timeout_ms: i64) -> PyResult<PinnedBuffer> {
        let (library, pool) = (library(), self.0);
        let data = library.numaheap_buffer_data()?;
        // SAFETY: see the module.
        py.detach(|| unsafe {
            // An older library has only the first of these.
            let buffer = match timeout_ms {
                0 => library.numaheap_pool_alloc()?(pool, size),
                _ => library.numaheap_pool_alloc_timeout()?(pool, size, timeout_ms),
            };
            let handle = buffer.ok_or_else(failure)?;
            Ok(PinnedBuffer { handle, address: data(handle), size })
        })
    }

    fn reserve(&self, py: Python<'_>, size: usize) -> PyResult<()> {
        let reserve = library().numaheap_pool_reserve()?;
        // SAFETY: see the module.
        py.detach(|| check(unsafe { reserve(self.0, size) }))
    }

    fn trim(&self, py: Python<'_>) -> PyResult<()> {
        let trim = library().numaheap_pool_trim()?;
        // SAFETY: see the module.
        py.detach(|| unsafe { trim(self.0) });
        Ok(())
    }

    fn stats(&self, py: Python<'_>, count: usize) -> PyResult<Vec<u64>> {
        let stats = library().numaheap_pool_stats()?;
        // SAFETY: see the module, and `out` has `size` bytes.
        py.detach(|| figures(count, |out, size| unsafe { stats(self.0, out, size) }))
    }
}

impl Drop for Pool {
    /// Unpinning waits for the GPU. An interpreter that is ending leaves the memory to the kernel.
    fn drop(&mut self) {
        if let Ok(destroy) = library().numaheap_pool_destroy() {
            // SAFETY: the handle is not used again, and the pool's buffers stay valid.
            Python::try_attach(|py| py.detach(|| unsafe { destroy(self.0) }));
        }
    }
}

/// Pinned bytes with the buffer protocol, from `PinnedPool.alloc`.
///
/// They return to the pool when this object is gone, and every array, tensor or view of them.
// There is no way to free it sooner: PyTorch releases its view at once, and keeps only the object.
#[pyclass(frozen, weakref, module = "numaheap")]
pub struct PinnedBuffer {
    handle: Handle,
    /// Where the first byte lies.
    #[pyo3(get)]
    address: usize,
    size: usize,
}

#[pymethods]
impl PinnedBuffer {
    fn __len__(&self) -> usize {
        self.size
    }

    fn __repr__(&self) -> String {
        format!("<numaheap.PinnedBuffer of {} bytes at {:#x}>", self.size, self.address)
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let bytes = with_exposed_provenance_mut(this.get().address);
        let size = this.get().size as ffi::Py_ssize_t;
        // SAFETY: Python gives the view, which takes a reference to the bytes' owner.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), bytes, size, 0, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}

impl Drop for PinnedBuffer {
    fn drop(&mut self) {
        if let Ok(free) = library().numaheap_buffer_free() {
            // SAFETY: no view is left. The call does not wait, not even for a copy from the buffer.
            unsafe { free(self.handle) };
        }
    }
}
