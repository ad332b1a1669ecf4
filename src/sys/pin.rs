//! Locking memory into RAM, and keeping it out of forked children.

use super::call::{Errno, call};
use super::file;
use super::memory::Extent;

/// Faults `extent` in and keeps it in RAM.
pub fn lock(extent: Extent) -> Result<(), Errno> {
    // SAFETY: locking changes neither the contents nor the access rights of memory.
    unsafe { call(libc::SYS_mlock, [extent.start, extent.len]) }.map(drop)
}

/// Undoes [`lock`].
pub fn unlock(extent: Extent) -> Result<(), Errno> {
    // SAFETY: as for `lock`.
    unsafe { call(libc::SYS_munlock, [extent.start, extent.len]) }.map(drop)
}

/// `RLIMIT_MEMLOCK` in bytes, if there is one.
pub fn lock_limit() -> Option<u64> {
    let mut limits = [u64::MAX; 2];
    let written = limits.as_mut_ptr().expose_provenance();
    let arguments = [0, libc::RLIMIT_MEMLOCK as usize, 0, written];
    // SAFETY: the call writes two 64-bit limits, for which `limits` has room.
    unsafe { call(libc::SYS_prlimit64, arguments) }.ok()?;
    (limits[0] != u64::MAX).then_some(limits[0])
}

/// The bytes that count against [`lock_limit`] now, if the kernel says.
pub fn locked() -> Option<usize> {
    file::sizes(format_args!("/proc/self/status"), ["VmLck:"])?[0]
}

/// Leaves a hole at `extent` in every child, so that `fork` never shares or copies its pages.
///
/// # Safety
/// A child must not touch `extent` before it has called [`refill`].
pub unsafe fn hide_from_children(extent: Extent) -> Result<(), Errno> {
    let advice = libc::MADV_DONTFORK as usize;
    // SAFETY: the advice changes nothing in this process, and the caller answers for children.
    unsafe { call(libc::SYS_madvise, [extent.start, extent.len, advice]) }.map(drop)
}

/// Puts untouched zeroed memory at `extent`, whatever was there.
///
/// # Safety
/// `extent` is the caller's, and nothing needs its contents.
pub unsafe fn refill(extent: Extent) -> Result<(), Errno> {
    let access = (libc::PROT_READ | libc::PROT_WRITE) as usize;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED | libc::MAP_NORESERVE;
    let arguments = [extent.start, extent.len, access, flags as usize, usize::MAX, 0];
    // SAFETY: as the caller promises.
    unsafe { call(libc::SYS_mmap, arguments) }.map(drop)
}

/// Has the C library call `handler` at exit, before those that were registered earlier.
#[cfg(feature = "cuda")]
pub fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the function is safe to call, and the C library runs it early if we are unloaded.
    unsafe { libc::atexit(handler) };
}
