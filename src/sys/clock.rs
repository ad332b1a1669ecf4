//! Clocks.

use core::time::Duration;

fn read(clock: libc::clockid_t) -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes one `timespec`.
    unsafe { reader()(clock, &raw mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

type Reader = unsafe extern "C" fn(libc::clockid_t, *mut libc::timespec) -> libc::c_int;

/// The kernel's own `clock_gettime`. A wrapper of the C library's, such as libfaketime, may allocate,
/// use thread-local storage, or tell another time.
#[cfg(all(target_pointer_width = "64", any(target_arch = "x86_64", target_arch = "aarch64")))]
#[inline]
fn reader() -> Reader {
    use core::sync::atomic::{AtomicPtr, Ordering::Relaxed};
    static READER: AtomicPtr<()> = AtomicPtr::new(first as *mut ());

    unsafe extern "C" fn first(clock: libc::clockid_t, time: *mut libc::timespec) -> libc::c_int {
        let names = [c"__vdso_clock_gettime", c"__kernel_clock_gettime"];
        let found = names.into_iter().find_map(super::vdso::find);
        READER.store(found.map_or(slow as *mut (), super::memory::pointer), Relaxed);
        // SAFETY: the caller's arguments suit any reader.
        unsafe { reader()(clock, time) }
    }

    unsafe extern "C" fn slow(clock: libc::clockid_t, time: *mut libc::timespec) -> libc::c_int {
        let arguments = [clock as usize, time.expose_provenance()];
        // SAFETY: as above.
        unsafe { super::call::raw(libc::SYS_clock_gettime, arguments) }.map_or(-1, |_| 0)
    }

    // SAFETY: each of the three functions has this type.
    unsafe { core::mem::transmute::<*mut (), Reader>(READER.load(Relaxed)) }
}

#[cfg(not(all(
    target_pointer_width = "64",
    any(target_arch = "x86_64", target_arch = "aarch64")
)))]
fn reader() -> Reader {
    libc::clock_gettime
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

/// The time since 1970.
pub fn wall() -> Duration {
    read(libc::CLOCK_REALTIME)
}
