//! The header's functions for the pinned pool. Its two handles are boxes.

use crate::control::{node_number, report, status};
use crate::error::Failure;
use core::ffi::c_int;
use core::ptr::null_mut;
use heap::pinned::{PinnedBuf, PinnedPool, PoolBuilder};
use libc::EINVAL;

/// `NUMAHEAP_ANY_NODE` and `NUMAHEAP_NO_GPU`.
const NONE: c_int = -1;

fn handle<T>(result: Result<T, Failure>) -> *mut T {
    result.map_or_else(Failure::null, |value| Box::into_raw(Box::new(value)))
}

fn given(pool: Option<&PinnedPool>) -> Result<&PinnedPool, Failure> {
    pool.ok_or_else(|| Failure::new(EINVAL, "the pool is NULL"))
}

#[unsafe(no_mangle)]
extern "C" fn numaheap_pool_create(max_size: usize, node: c_int, gpu: c_int) -> *mut PinnedPool {
    handle(create(max_size, node, gpu))
}

fn create(max_size: usize, node: c_int, gpu: c_int) -> Result<PinnedPool, Failure> {
    let mut builder = PinnedPool::builder();
    if max_size != 0 {
        builder = builder.max_size(max_size);
    }
    if node != NONE {
        builder = builder.node(node_number(node)?);
    }
    if gpu != NONE {
        let negative = |_| Failure::new(EINVAL, format_args!("GPU {gpu} is negative"));
        builder = for_gpu(builder, gpu.try_into().map_err(negative)?)?;
    }
    Ok(builder.build()?)
}

#[cfg(feature = "cuda")]
fn for_gpu(builder: PoolBuilder, gpu: usize) -> Result<PoolBuilder, Failure> {
    Ok(builder.backend(heap::pinned::Cuda::new(gpu)?))
}

#[cfg(not(feature = "cuda"))]
fn for_gpu(_: PoolBuilder, _: usize) -> Result<PoolBuilder, Failure> {
    Err(Failure::new(libc::ENODEV, "libnumaheap.so was built without its `cuda` feature"))
}

#[unsafe(no_mangle)]
extern "C" fn numaheap_pool_destroy(pool: Option<Box<PinnedPool>>) {
    drop(pool);
}

#[unsafe(no_mangle)]
extern "C" fn numaheap_pool_trim(pool: Option<&PinnedPool>) {
    pool.inspect(|pool| pool.trim());
}

#[unsafe(no_mangle)]
unsafe extern "C" fn numaheap_pool_stats(
    pool: Option<&PinnedPool>,
    out: *mut u8,
    size: usize,
) -> c_int {
    status(given(pool).map(PinnedPool::stats).and_then(|stats| {
        // The fields of `numaheap_pool_stats_t`, in its order. New ones go at the end.
        let figures = [stats.pinned as u64, stats.in_use as u64, stats.hits, stats.misses];
        // SAFETY: the header asks this of the caller.
        unsafe { report(&figures, out, size) }
    }))
}

#[unsafe(no_mangle)]
extern "C" fn numaheap_pool_alloc(pool: Option<&PinnedPool>, size: usize) -> *mut Buffer {
    handle(given(pool).and_then(|pool| {
        let mut owner = pool.alloc(size)?;
        Ok(Buffer { data: owner.as_mut_ptr(), size, _owner: owner })
    }))
}

/// The address is taken once, since no reference may be made to bytes that a device is writing.
struct Buffer {
    data: *mut u8,
    size: usize,
    _owner: PinnedBuf,
}

#[unsafe(no_mangle)]
extern "C" fn numaheap_buffer_data(buffer: Option<&Buffer>) -> *mut u8 {
    buffer.map_or(null_mut(), |buffer| buffer.data)
}

#[unsafe(no_mangle)]
extern "C" fn numaheap_buffer_size(buffer: Option<&Buffer>) -> usize {
    buffer.map_or(0, |buffer| buffer.size)
}

#[unsafe(no_mangle)]
extern "C" fn numaheap_buffer_free(buffer: Option<Box<Buffer>>) {
    drop(buffer);
}
