//! The gate through which the calls for memory and threads pass, and where tests make them fail.

use libc::{c_int, c_long};

/// The error number of a refused call.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct Errno(pub c_int);

#[cfg(test)]
type Interceptor = fn(c_long, &[usize; 6]) -> Result<(), Errno>;

/// Sees each call's number and arguments before the kernel does, and may refuse it. It holds for the
/// whole process, so a test that sets it runs in a child of its own.
#[cfg(test)]
pub static INTERCEPTOR: std::sync::OnceLock<Interceptor> = std::sync::OnceLock::new();

/// Makes system call `number`, and leaves `errno` as it was: `free` must not change it.
///
/// # Safety
/// The call must be sound with these arguments.
pub unsafe fn call<const N: usize>(number: c_long, arguments: [usize; N]) -> Result<usize, Errno> {
    let mut all = [0; 6];
    all[..N].copy_from_slice(&arguments);
    #[cfg(test)]
    INTERCEPTOR.get().map_or(Ok(()), |intercept| intercept(number, &all))?;
    let [a, b, c, d, e, f] = all;
    // SAFETY: the caller vouches for the call, and `errno` belongs to this thread.
    unsafe {
        let errno = libc::__errno_location();
        let before = *errno;
        match libc::syscall(number, a, b, c, d, e, f) {
            -1 => Err(Errno(errno.replace(before))),
            result => Ok(result as usize),
        }
    }
}

/// Runs `work`, which may call the C library, and leaves `errno` as it was.
pub fn keeping_errno<R>(work: impl FnOnce() -> R) -> R {
    // SAFETY: `errno` belongs to this thread and lives as long as it does.
    let (errno, before) = unsafe { (libc::__errno_location(), *libc::__errno_location()) };
    let result = work();
    // SAFETY: as above.
    unsafe { *errno = before };
    result
}
