//! The process's environment, read in place, since `std::env` allocates and takes a lock.

#![allow(unsafe_code)]

use core::ffi::{CStr, c_char};
use core::{iter, ptr};

unsafe extern "C" {
    static mut environ: *const *const c_char;
}

/// Lends out the `NAME=value` entries.
///
/// There are none before libc has set `environ`, and none in a set-user-ID or otherwise privileged
/// program, whose environment belongs to someone that it does not trust.
pub fn with_entries<T>(read: impl FnOnce(&mut dyn Iterator<Item = &[u8]>) -> T) -> T {
    // SAFETY: `getauxval` has no preconditions. Changing the environment while another thread
    // reads it is already forbidden to the program, as it is around `getenv`.
    let mut next =
        unsafe { if libc::getauxval(libc::AT_SECURE) == 0 { environ } else { ptr::null() } };
    read(&mut iter::from_fn(|| {
        // SAFETY: `next` is null or points into an array of C strings that ends with a null,
        // past which it never moves. The strings outlive `read`, for the reason above.
        unsafe {
            let entry = *next.as_ref().filter(|entry| !entry.is_null())?;
            next = next.add(1);
            Some(CStr::from_ptr(entry).to_bytes())
        }
    }))
}
