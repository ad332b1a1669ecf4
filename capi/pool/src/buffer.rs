//! `numaheap_buffer`.

use crate::arguments::{given, handle};
use crate::pool::Pool;
use core::ptr::null_mut;
use heap::pinned::PinnedBuf;

/// The address is taken once, since no reference may be made to bytes that a device is writing.
pub struct Buffer {
    data: *mut u8,
    pub owner: PinnedBuf,
}

fn alloc(pool: Option<&Pool>, size: usize, timeout_ms: i64) -> *mut Buffer {
    let owner = given("pool", pool).and_then(|pool| pool.alloc(size, timeout_ms));
    handle(owner.map(|mut owner| Buffer { data: owner.as_mut_ptr(), owner }))
}

#[unsafe(no_mangle)]
extern "C" fn numaheap_pool_alloc(pool: Option<&Pool>, size: usize) -> *mut Buffer {
    alloc(pool, size, 0)
}

#[unsafe(no_mangle)]
extern "C" fn numaheap_pool_alloc_timeout(
    pool: Option<&Pool>,
    size: usize,
    timeout_ms: i64,
) -> *mut Buffer {
    alloc(pool, size, timeout_ms)
}

#[unsafe(no_mangle)]
extern "C" fn numaheap_buffer_data(buffer: Option<&Buffer>) -> *mut u8 {
    buffer.map_or(null_mut(), |buffer| buffer.data)
}

#[unsafe(no_mangle)]
extern "C" fn numaheap_buffer_size(buffer: Option<&Buffer>) -> usize {
    buffer.map_or(0, |buffer| buffer.owner.len())
}

#[unsafe(no_mangle)]
extern "C" fn numaheap_buffer_free(buffer: Option<Box<Buffer>>) {
    drop(buffer);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn numaheap_buffer_free_now(buffer: Option<Box<Buffer>>) {
    if let Some(buffer) = buffer {
        // SAFETY: the header asks this of the caller.
        unsafe { buffer.owner.free_now() };
    }
}
