//! Clocks.

use core::time::Duration;

fn read(clock: libc::clockid_t) -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes one `timespec`.
    unsafe { libc::clock_gettime(clock, &raw mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Milliseconds since boot, a few of them late. It takes nanoseconds and no system call.
#[inline]
pub fn millis() -> u64 {
    #[cfg(test)]
    if let now @ 1.. = super::fault::CLOCK.load(core::sync::atomic::Ordering::Relaxed) {
        return now;
    }
    read(libc::CLOCK_MONOTONIC_COARSE).as_millis() as u64
}

/// The time since boot.
pub fn precise() -> Duration {
    read(libc::CLOCK_MONOTONIC)
}
