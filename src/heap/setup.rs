//! Sets the heap up on its first use, carries it across `fork`, and reports on it at exit.

use crate::helper;
use crate::node::{Arena, settings};
use crate::options::Config;
use crate::sys::lock::{Hold, Lock};
use crate::sys::sync::{self, AtomicU32};
use crate::sys::{stderr, thread};
use crate::thread::life;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

static IS_READY: AtomicBool = AtomicBool::new(false);
static SETTING_UP: Lock<()> = Lock::with_state(AtomicU32::new(0));

#[inline]
pub fn is_ready() -> bool {
    IS_READY.load(Acquire)
}

#[inline]
pub fn ensure(config: &Config) {
    if !is_ready() {
        set_up(config);
    }
}

/// For calls that do not come through a handle. If a handle is the global allocator, its `Config`
/// must be the one that counts, so it gets the chance to be first.
pub fn ensure_from_outside() {
    if !is_ready() {
        let mut probe = Vec::<u8>::new();
        _ = probe.try_reserve(1);
        core::hint::black_box(probe);
        ensure(&Config::new());
    }
}

/// Installs the fork handlers, the first time.
pub fn watch_forks() {
    static HAS_HANDLERS: AtomicBool = AtomicBool::new(false);
    // The C library may allocate in here, and so come back to this function.
    if !HAS_HANDLERS.swap(true, Relaxed) {
        thread::on_fork(before_fork, after_fork, after_fork_in_child);
        // libnumaheap.so is linked to stay loaded, and the loader itself may be its caller.
        if !cfg!(feature = "internal-capi") {
            thread::stay_loaded();
        }
    }
}

#[cold]
fn set_up(config: &Config) {
    watch_forks();
    let _guard = SETTING_UP.lock();
    if is_ready() {
        return;
    }
    let options = &settings::decide(config).options;
    sync::prepare_heavy_fence();
    life::prepare();
    if options.stats {
        stderr::keep();
    }
    if options.reserve > 0
        && let Err(error) = super::reserve_here(options.reserve)
    {
        stderr::line(format_args!("NUMAHEAP_RESERVE is ignored: {error}"));
    }
    IS_READY.store(true, Release);
}

/// Visits every lock of the heap, in the order in which they are taken. Each list of locks is
/// fixed once the locks before it are held.
fn each_lock(mut visit: impl FnMut(&'static dyn Hold)) {
    visit(&SETTING_UP);
    #[cfg(feature = "checked")]
    crate::checked::each_lock(&mut visit);
    #[cfg(feature = "profile")]
    super::sampler::locks().for_each(&mut visit);
    life::each_lock(&mut visit);
    Arena::each_lock(visit);
}

extern "C" fn before_fork() {
    each_lock(Hold::hold);
    sync::set_forking(true);
}

extern "C" fn after_fork() {
    sync::set_forking(false);
    // SAFETY: this thread holds them all, or has made them since. No other thread can make one until
    // the last, the permanent memory's, is open.
    each_lock(|lock| unsafe { lock.open() });
}

/// The other threads' caches stay as those of threads that sleep, and are swept like them.
extern "C" fn after_fork_in_child() {
    helper::forget_after_fork();
    after_fork();
}

#[used]
// SAFETY: the section holds functions that the loader calls at exit, and this is one.
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = at_exit;

extern "C" fn at_exit() {
    #[cfg(feature = "checked")]
    crate::checked::inspect_everything();
    if is_ready() && settings::settings().options.stats {
        stderr::restore();
        stderr::text(format_args!("{}\n", super::stats()));
    }
}
