//! `numaheap_stream`.

use crate::arguments::{given, handle};
use crate::buffer::Buffer;
use crate::error::{Failure, status};
use crate::pointer;
use crate::pool::Pool;
use core::ffi::{c_int, c_void};
use core::ptr::NonNull;
use heap::pinned::{DeviceRange, PinnedStream};
use libc::EINVAL;

#[unsafe(no_mangle)]
unsafe extern "C" fn numaheap_stream_create(
    pool: Option<&Pool>,
    stream: *mut c_void,
) -> *mut PinnedStream {
    // SAFETY: the header asks that the stream outlive the result.
    handle(given("pool", pool).and_then(|pool| unsafe { pool.gpu()?.join(stream) }))
}

#[unsafe(no_mangle)]
extern "C" fn numaheap_stream_destroy(stream: Option<Box<PinnedStream>>) {
    drop(stream);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn numaheap_stream_release(
    stream: Option<&PinnedStream>,
    buffer: *mut Buffer,
) -> c_int {
    status(given("stream", stream).and_then(|stream| match buffer.is_null() {
        true => Ok(()),
        // SAFETY: a buffer's handle is a box, which the caller gives up.
        false => Ok(stream.release(unsafe { Box::from_raw(buffer) }.owner)?),
    }))
}

#[unsafe(no_mangle)]
extern "C" fn numaheap_stream_free(stream: Option<&PinnedStream>, pointer: *mut c_void) -> c_int {
    let stream = given("stream", stream);
    status(stream.and_then(|stream| pointer::free(pointer, |owner| Ok(stream.release(owner)?))))
}

/// # Safety
/// Unless it is null, `device` points to `size` bytes that the copy may use.
unsafe fn ends(
    host: *mut u8,
    device: *const c_void,
    size: usize,
) -> Result<(NonNull<[u8]>, DeviceRange<u8>), Failure> {
    let host = if size == 0 { Some(NonNull::dangling()) } else { NonNull::new(host) };
    match host.filter(|_| (size == 0 || !device.is_null()) && isize::try_from(size).is_ok()) {
        // SAFETY: as the caller promises.
        Some(host) => Ok((NonNull::slice_from_raw_parts(host, size), unsafe {
            DeviceRange::new(device.addr() as u64, size)
        })),
        None => Err(Failure::new(
            EINVAL,
            format_args!("a copy of {size} bytes has a NULL end, or is too long"),
        )),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn numaheap_stream_upload(
    stream: Option<&PinnedStream>,
    device: *mut c_void,
    host: *const u8,
    size: usize,
) -> c_int {
    // SAFETY: the header asks for two valid ranges.
    status(given("stream", stream).and_then(|stream| unsafe {
        let (host, mut device) = ends(host.cast_mut(), device, size)?;
        Ok(stream.upload(host.as_ref(), &mut device)?)
    }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn numaheap_stream_download(
    stream: Option<&PinnedStream>,
    host: *mut u8,
    device: *const c_void,
    size: usize,
) -> c_int {
    // SAFETY: the header asks for two valid ranges.
    status(given("stream", stream).and_then(|stream| unsafe {
        let (mut host, device) = ends(host, device, size)?;
        Ok(stream.download(&device, host.as_mut())?)
    }))
}
