//! Lets one thread sleep until another has work for it, at no system call while it is awake.
//!
//! The sleeper arms the bell, looks for work once more, and sleeps. A worker publishes work and
//! rings. A full fence stands between the two steps on each side, so either the sleeper sees the
//! work or the worker sees the armed bell.

use crate::sys::sync::Ordering::{Relaxed, SeqCst};
use crate::sys::sync::{AtomicU32, fence, wait, wake};
use core::time::Duration;

/// What a sleeper wants to be woken for. The values are bits of the bell's word.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
#[repr(u32)]
pub enum Call {
    /// Memory may have become idle.
    Freed = 1,
    /// The stock is below its low mark.
    Stock = 2,
    /// A worker has left bookkeeping to be done.
    Errand = 4,
}

/// The calls that the sleeper listens for; none while it is awake.
#[derive(Default)]
pub struct Bell(AtomicU32);

impl Bell {
    /// Wakes the sleeper if it listens for `call`.
    #[inline]
    pub fn ring(&self, call: Call) {
        fence(SeqCst);
        if self.0.load(Relaxed) & call as u32 != 0 && self.0.swap(0, Relaxed) != 0 {
            wake(&self.0);
        }
    }

    /// Sleeps until one of `calls` or the time-out, unless `has_work` says otherwise.
    pub fn sleep(
        &self,
        calls: impl IntoIterator<Item = Call>,
        timeout: Option<Duration>,
        has_work: impl FnOnce() -> bool,
    ) {
        let armed = calls.into_iter().fold(0, |armed, call| armed | call as u32);
        self.0.swap(armed, Relaxed);
        fence(SeqCst);
        if !has_work() {
            wait(&self.0, armed, timeout);
        }
        self.0.swap(0, Relaxed);
    }
}
