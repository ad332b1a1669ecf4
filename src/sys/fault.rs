//! Test-only: makes chosen system calls fail, and pretends to other page sizes.
//!
//! The settings hold for the whole process, so a test that uses them runs in a child of its own.

use super::call::Errno;
use libc::c_long;
use std::sync::OnceLock;

/// Sees each call's number and arguments before the kernel does, and may refuse it.
pub type Interceptor = fn(c_long, &[usize; 6]) -> Result<(), Errno>;

/// The interceptor in force.
pub static INTERCEPTOR: OnceLock<Interceptor> = OnceLock::new();

/// The page and huge-page sizes to report in place of the machine's.
pub static PAGE_SIZES: OnceLock<(usize, usize)> = OnceLock::new();

pub(super) fn intercept(number: c_long, arguments: &[usize; 6]) -> Result<(), Errno> {
    INTERCEPTOR.get().map_or(Ok(()), |it| it(number, arguments))
}
