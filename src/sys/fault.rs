//! Test-only: pretends to other page sizes and times. `call::INTERCEPTOR` makes system calls fail.
//!
//! The settings hold for the whole process, so a test that uses them runs in a child of its own.

use core::sync::atomic::AtomicU64;
use std::sync::OnceLock;

/// The page and huge-page sizes to report in place of the machine's.
pub static PAGE_SIZES: OnceLock<(usize, usize)> = OnceLock::new();

/// The milliseconds to report in place of the clock's, unless zero.
pub static CLOCK: AtomicU64 = AtomicU64::new(0);
