//! Tells of a report that can't be written, once.

use crate::sys::call::Errno;
use crate::sys::output::Lossy;
use crate::sys::stderr;
use core::sync::atomic::{AtomicI32, Ordering::Relaxed};

/// Zero, the error that is yet to be told, or `TOLD`.
pub struct Complaint(AtomicI32);

const TOLD: i32 = -1;

impl Complaint {
    pub const fn new() -> Self {
        Self(AtomicI32::new(0))
    }

    /// The helper has no standard error, so its failure waits for the next call on another thread.
    pub fn check(&self, words: &str, path: &[u8], result: Result<(), Errno>) {
        _ = result.map_err(|Errno(code)| self.0.compare_exchange(0, code, Relaxed, Relaxed));
        if let code @ 1.. = self.0.load(Relaxed)
            && stderr::stream().descriptor().is_some()
        {
            self.0.store(TOLD, Relaxed);
            stderr::line(format_args!("{words} \"{}\": {}", Lossy(path), Errno(code)));
        }
    }
}
