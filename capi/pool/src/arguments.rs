//! The conventions of the header's arguments.

use crate::error::Failure;
use core::ffi::c_int;
use libc::EINVAL;

/// Fills a caller's structure of `size` bytes with as many `figures` as it has room for, and the
/// rest of it with zeroes. So it does not matter which of header and library is the newer.
///
/// # Safety
/// `out` is null, or points to `size` bytes that may be written.
pub unsafe fn report(figures: &[u64], out: *mut u8, size: usize) -> Result<(), Failure> {
    if out.is_null() {
        return Err(Failure::new(EINVAL, "the structure to fill is NULL"));
    }
    // SAFETY: as the caller promises.
    unsafe {
        out.write_bytes(0, size);
        out.copy_from_nonoverlapping(figures.as_ptr().cast(), size.min(size_of_val(figures)));
    }
    Ok(())
}

pub fn node_number(node: c_int) -> Result<u32, Failure> {
    node.try_into().map_err(|_| Failure::new(EINVAL, format_args!("node {node} is negative")))
}

pub(crate) fn given<'a, T>(name: &str, handle: Option<&'a T>) -> Result<&'a T, Failure> {
    handle.ok_or_else(|| Failure::new(EINVAL, format_args!("the {name} is NULL")))
}

/// Every handle is a box.
pub(crate) fn handle<T>(result: Result<T, Failure>) -> *mut T {
    result.map_or_else(Failure::null, |value| Box::into_raw(Box::new(value)))
}
