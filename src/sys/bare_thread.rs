//! A thread that the C library knows nothing of.
//!
//! To the C library, a program with such a thread still has only its own. So it ends when its last
//! one does, keeps its single-threaded fast paths, and repeats no change of credentials here.
//! Starting one allocates nothing and takes no lock, so it can be done inside any call to the heap.
//!
//! The price is that the thread has no thread-local storage but `errno`. It may call the C library
//! only for `memcpy`'s kind, since any other function may have a preloaded wrapper that uses some.

use super::call::{call, keeping_errno};
use super::memory::{self, Extent};
use super::sync::wait;
use super::{clock, file, thread};
use core::ffi::{c_int, c_void};
use core::sync::atomic::Ordering::{Acquire, Relaxed};
use core::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};
use core::time::Duration;

/// Ample even for a debug build.
const STACK: usize = 128 << 10;

/// No C library keeps the thread pointer further from `pthread_self`, nor a page larger.
const MARGIN: usize = 64 << 10;

/// Exactly those of `pthread_create`, since filters and emulators accept no others.
const FLAGS: c_int = libc::CLONE_VM
    | libc::CLONE_FS
    | libc::CLONE_FILES
    | libc::CLONE_SYSVSEM
    | libc::CLONE_SIGHAND
    | libc::CLONE_THREAD
    | libc::CLONE_SETTLS
    | libc::CLONE_PARENT_SETTID
    | libc::CLONE_CHILD_CLEARTID;

type Main = extern "C" fn(*mut c_void) -> c_int;

unsafe extern "C" {
    // musl's public function refuses to make threads, and libnumaheap.so has a `clone` of its own.
    #[cfg_attr(any(target_env = "gnu", target_feature = "crt-static"), link_name = "__clone")]
    fn clone(main: Main, stack: *mut c_void, flags: c_int, argument: *mut c_void, ...) -> c_int;
}

/// A place for one such thread at a time.
pub struct BareThread {
    /// The top of its stack and its thread pointer, or zero until they are mapped.
    stack: AtomicUsize,
    pointer: AtomicUsize,
    /// Its id. The kernel writes it, and clears it when the thread has left its stack.
    running: AtomicU32,
    /// The same id, which stays.
    latest: AtomicU32,
    ended_at: AtomicU64,
}

impl BareThread {
    pub const fn new() -> Self {
        Self {
            stack: AtomicUsize::new(0),
            pointer: AtomicUsize::new(0),
            running: AtomicU32::new(0),
            latest: AtomicU32::new(0),
            ended_at: AtomicU64::new(0),
        }
    }

    /// Starts the thread with the caller's signal mask, and says whether that worked.
    ///
    /// # Safety
    /// No other thread starts one meanwhile, and any earlier one is ending. `main` uses no
    /// thread-local storage.
    pub unsafe fn start(&'static self, main: fn()) -> bool {
        extern "C" fn run(call: *mut c_void) -> c_int {
            // SAFETY: `start` has put these two at the top of the stack.
            let (this, main) = unsafe { call.cast::<(&BareThread, fn())>().read() };
            this.latest.store(thread::id(), Relaxed);
            main();
            this.ended_at.store(clock::millis(), Relaxed);
            0
        }

        while self.running.load(Acquire) != 0 {
            pause();
        }
        if self.stack.load(Relaxed) == 0 && self.map().is_none() {
            return false;
        }
        let top = memory::pointer::<c_void>(self.stack.load(Relaxed));
        let (pointer, id) = (self.pointer.load(Relaxed), self.running.as_ptr());
        #[cfg(feature = "internal-counts")]
        super::observer::tell(super::observer::Event::Calling(libc::SYS_clone, [0; 6]));
        // SAFETY: no thread uses the stack or what lies above it. The id's word is static.
        keeping_errno(|| unsafe {
            top.cast::<(&Self, fn())>().write((self, main));
            clone(run, top, FLAGS, top, id, pointer, id) > 0
        })
    }

    /// Maps a guard, the stack, and zeroes around a thread pointer as far as `errno` lies from it.
    fn map(&self) -> Option<()> {
        // SAFETY: neither function has preconditions.
        let distance =
            unsafe { libc::__errno_location().addr().abs_diff(libc::pthread_self() as usize) };
        let reach = (distance + MARGIN / 2).next_multiple_of(MARGIN);
        let room = memory::reserve(MARGIN + STACK + 2 * reach).ok()?;
        let usable = Extent::between(room.start + MARGIN, room.end());
        _ = memory::advise(usable, memory::Advice::SmallPages);
        let pointer = room.end() - reach;
        // SAFETY: the mapping is new. On x86-64 the word at a thread pointer holds its own address.
        unsafe {
            memory::open(usable).inspect_err(|_| _ = memory::unmap(room)).ok()?;
            memory::pointer::<usize>(pointer).write(pointer);
        }
        self.pointer.store(pointer, Relaxed);
        self.stack.store(usable.start + STACK - 64, Relaxed);
        Some(())
    }

    /// Whether the books speak of a thread that this process does not have, as after a bare `clone`.
    pub fn is_missing(&self) -> bool {
        let id = self.running.load(Relaxed);
        id != 0 && thread::exists(id) == Some(false)
    }

    /// Waits until the kernel no longer counts a thread that is ending.
    pub fn wait_until_gone(&self) {
        /// After this many milliseconds, a thread with that id is another.
        const LINGERING: u64 = 2000;
        while self.running.load(Acquire) != 0 && !self.is_missing() {
            pause();
        }
        let (id, deadline) = (self.latest.load(Relaxed), self.ended_at.load(Relaxed) + LINGERING);
        if id == 0 || clock::millis() > deadline {
            return;
        }
        while thread::exists(id) == Some(true) && clock::millis() <= deadline {
            pause();
        }
        // The id goes just before the thread leaves the process's list, under a lock that this takes.
        let mut pending = 0_u64;
        // SAFETY: the kernel writes one mask of this size.
        _ = unsafe { call(libc::SYS_rt_sigpending, [(&raw mut pending).expose_provenance(), 8]) };
    }

    pub fn forget_after_fork(&self) {
        self.running.store(0, Relaxed);
        self.latest.store(0, Relaxed);
    }
}

fn pause() {
    wait(&AtomicU32::new(0), 0, Some(Duration::from_micros(10)));
}

/// Gives the calling thread a table of descriptors of its own, with none but `kept`, and says whether
/// that worked.
pub fn leave_descriptors(kept: Option<usize>) -> bool {
    let first = kept.map_or(0, |kept| kept + 1);
    let the_rest = [first, u32::MAX as usize, libc::CLOSE_RANGE_UNSHARE as usize];
    let size = |line: &str| line.strip_prefix("FDSize:")?.trim().parse::<usize>().ok();
    // SAFETY: descriptors are closed only in a table that no other thread has.
    unsafe {
        let close = |it| _ = (Some(it) != kept).then(|| call(libc::SYS_close, [it]));
        if call(libc::SYS_close_range, the_rest).is_ok() {
            (0..first).for_each(close);
            return true;
        }
        // Before Linux 5.9.
        let is_apart = call(libc::SYS_unshare, [libc::CLONE_FILES as usize]).is_ok();
        let count = is_apart.then(|| {
            close(0);
            file::find(format_args!("/proc/thread-self/status"), size)
        });
        count.flatten().map(|count| (0..count).for_each(close)).is_some()
    }
}
