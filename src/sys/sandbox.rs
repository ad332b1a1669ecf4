//! Which calls are safe under a seccomp filter.
//!
//! A filter may kill at a call instead of refusing it, as systemd's do, and nothing tells which. So
//! under a filter, a call that common ones leave out is first tried in a throw-away child. A filter
//! can arrive at any time and on any one thread, so the question is asked anew for each call.

use super::call::{Errno, call};
use super::file;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use libc::c_long;

/// Whether the calling thread has a filter, or will not be told.
pub fn is_filtered() -> bool {
    // SAFETY: the call only returns a setting. A kernel without seccomp calls it invalid.
    let mode = unsafe { call(libc::SYS_prctl, [libc::PR_GET_SECCOMP as usize]) };
    !matches!(mode, Ok(0) | Err(Errno(libc::EINVAL)))
}

/// A system call that common filters kill at.
pub struct Risky {
    number: c_long,
    /// The latest trial: how many filters there were, above two bits for its outcome.
    trial: AtomicU64,
}

const SURVIVED: u64 = 1;
const DIED: u64 = 2;

impl Risky {
    pub const fn new(number: c_long) -> Self {
        Self { number, trial: AtomicU64::new(0) }
    }

    /// Makes the call, or answers `EPERM` if that might be fatal.
    ///
    /// # Safety
    /// As for [`call`].
    pub unsafe fn call<const N: usize>(&self, arguments: [usize; N]) -> Result<usize, Errno> {
        if is_filtered() && !self.is_survivable() {
            return Err(Errno(libc::EPERM));
        }
        // SAFETY: as the caller promises.
        unsafe { call(self.number, arguments) }
    }

    fn is_survivable(&self) -> bool {
        let count = |line: &str| line.strip_prefix("Seccomp_filters:")?.trim().parse::<u64>().ok();
        let filters = file::find(format_args!("/proc/thread-self/status"), count).unwrap_or(0);
        let mut trial = self.trial.load(Relaxed);
        if trial == 0 || trial >> 2 != filters {
            trial = filters << 2 | if survives_in_a_child(self.number) { SURVIVED } else { DIED };
            self.trial.store(trial, Relaxed);
        }
        trial & SURVIVED != 0
    }
}

/// The child has no signal for its end, so neither `SIGCHLD` nor the program's `wait` tells of it.
#[cold]
fn survives_in_a_child(number: c_long) -> bool {
    // SAFETY: the child has a copy of our memory, runs none of the program's handlers, and makes
    // only these calls. With zeroes for arguments, none of ours has any effect.
    with_signals_blocked(|| unsafe {
        let Ok(child) = call(libc::SYS_clone, []) else { return false };
        if child == 0 {
            // Its death is to leave no core file.
            _ = call(libc::SYS_prctl, [libc::PR_SET_DUMPABLE as usize]);
            _ = call(number, []);
            libc::_exit(0);
        }
        let mut status = -1_i32;
        let arguments = [child, (&raw mut status).expose_provenance(), libc::__WALL as usize];
        call(libc::SYS_wait4, arguments).is_ok() && status == 0
    })
}

/// Runs `work` with every signal blocked, the C library's own included. A thread or child that it
/// starts keeps them so.
pub fn with_signals_blocked<R>(work: impl FnOnce() -> R) -> R {
    let swap_mask = |mask: u64| {
        let mut before = 0_u64;
        let (new, old) =
            ((&raw const mask).expose_provenance(), (&raw mut before).expose_provenance());
        // SAFETY: the kernel reads one mask of this size and writes another.
        _ = unsafe { call(libc::SYS_rt_sigprocmask, [libc::SIG_SETMASK as usize, new, old, 8]) };
        before
    };
    let before = swap_mask(u64::MAX);
    let result = work();
    swap_mask(before);
    result
}
