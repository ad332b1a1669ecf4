//! The `numaheap_pinned_` functions, in which a pointer stands for its buffer.

use crate::arguments::given;
use crate::error::{Failure, status};
use crate::owners::{self, GRANULE};
use crate::pool::Pool;
use core::ffi::{c_int, c_void};
use heap::pinned::PinnedBuf;
use libc::{EINVAL, ENOMEM};

/// A buffer of this size or more is aligned to it.
fn page_size() -> usize {
    // SAFETY: the call only reads a setting.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

fn alloc(
    pool: Option<&Pool>,
    align: usize,
    size: usize,
    timeout_ms: i64,
) -> Result<*mut u8, Failure> {
    if !align.is_power_of_two() {
        return Err(Failure::new(EINVAL, format_args!("alignment {align} is not a power of two")));
    }
    let len = match align {
        ..=GRANULE => size.max(1),
        _ => size.max(page_size()).saturating_add(align.saturating_sub(page_size())),
    };
    let mut owner = given("pool", pool)?.alloc(len, timeout_ms)?;
    let pointer = owner.as_mut_ptr().map_addr(|start| start.next_multiple_of(align));
    let too_high = || Failure::new(ENOMEM, format_args!("{pointer:p} has more than 48 bits"));
    owners::insert(pointer.addr(), owner).map(|()| pointer).ok_or_else(too_high)
}

/// Passes the buffer behind `pointer` to `end`, unless that is null.
pub fn free(
    pointer: *mut c_void,
    end: impl FnOnce(PinnedBuf) -> Result<(), Failure>,
) -> Result<(), Failure> {
    match owners::remove(pointer.addr()) {
        Some(owner) => end(owner),
        None if pointer.is_null() => Ok(()),
        None => Err(Failure::new(
            EINVAL,
            format_args!("{pointer:p} is not from numaheap_pinned_alloc, or has been freed"),
        )),
    }
}

#[unsafe(no_mangle)]
extern "C" fn numaheap_pinned_alloc(pool: Option<&Pool>, size: usize) -> *mut u8 {
    alloc(pool, 1, size, 0).unwrap_or_else(Failure::null)
}

#[unsafe(no_mangle)]
extern "C" fn numaheap_pinned_aligned_alloc(
    pool: Option<&Pool>,
    align: usize,
    size: usize,
    timeout_ms: i64,
) -> *mut u8 {
    alloc(pool, align, size, timeout_ms).unwrap_or_else(Failure::null)
}

#[unsafe(no_mangle)]
extern "C" fn numaheap_pinned_free(pointer: *mut c_void) -> c_int {
    status(free(pointer, |_| Ok(())))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn numaheap_pinned_free_now(pointer: *mut c_void) -> c_int {
    status(free(pointer, |owner| {
        // SAFETY: the header asks this of the caller.
        unsafe { owner.free_now() };
        Ok(())
    }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn numaheap_pinned_free_async(
    pool: Option<&Pool>,
    pointer: *mut c_void,
    stream: *mut c_void,
) -> c_int {
    let gpu = given("pool", pool).and_then(Pool::gpu);
    // SAFETY: the header asks for a valid stream.
    status(gpu.and_then(|gpu| free(pointer, |owner| unsafe { gpu.release(owner, stream) })))
}
