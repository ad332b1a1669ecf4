//! Counts each thread's locks and system calls.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use numaheap::internal::sys::observer::{Event, OBSERVER};
use numaheap::internal::sys::sync::this_thread;

pub const LOCKS: &str = "locks";
pub const WAITS: &str = "waits";

/// Every name but the first two is a kind of system call.
#[rustfmt::skip]
const NAMES: [&str; 13] = [
    LOCKS, WAITS, "futex", "mmap", "munmap", "mremap", "mprotect", "madvise", "collapse",
    "membarrier", "clone", "file", "other",
];

/// How often each thing happened, by its name.
pub type Counts = BTreeMap<String, f64>;

/// The helper has no thread-local storage, so threads find theirs in a hash table.
#[repr(align(128))]
struct Tally {
    thread: AtomicU32,
    counts: [AtomicU64; NAMES.len()],
}

pub const MAX_THREADS: usize = 4096;

static TALLIES: [Tally; 2 * MAX_THREADS] =
    [const { Tally { thread: AtomicU32::new(0), counts: [const { AtomicU64::new(0) }; _] } }; _];

fn own() -> &'static Tally {
    let thread = this_thread();
    let start = (thread.wrapping_mul(0x9e37_79b9) >> 16) as usize % TALLIES.len();
    let is_ours = |tally: &&Tally| match tally.thread.load(Relaxed) {
        0 => tally.thread.compare_exchange(0, thread, Relaxed, Relaxed).is_ok(),
        owner => owner == thread,
    };
    TALLIES[start..].iter().chain(&TALLIES).find(is_ours).expect("the table is half empty")
}

fn count(event: Event) {
    let names: &[_] = match event {
        Event::Locked => &[LOCKS],
        Event::Waiting => &[LOCKS, WAITS],
        Event::Calling(number, [_, _, advice, ..]) => &[match number {
            libc::SYS_futex => "futex",
            libc::SYS_mmap => "mmap",
            libc::SYS_munmap => "munmap",
            libc::SYS_mremap => "mremap",
            libc::SYS_mprotect => "mprotect",
            libc::SYS_madvise if advice == libc::MADV_COLLAPSE as usize => "collapse",
            libc::SYS_madvise => "madvise",
            libc::SYS_membarrier => "membarrier",
            libc::SYS_clone => "clone",
            libc::SYS_openat | libc::SYS_read | libc::SYS_pread64 | libc::SYS_close => "file",
            _ => "other",
        }],
    };
    for (name, count) in NAMES.iter().zip(&own().counts) {
        if names.contains(name) {
            count.fetch_add(1, Relaxed);
        }
    }
}

/// Adds to `counts` what this thread does during `work`.
pub fn during(counts: &mut Counts, work: impl FnOnce()) {
    OBSERVER.get_or_init(|| count);
    let read = || own().counts.each_ref().map(|count| count.load(Relaxed));
    let before = read();
    work();
    for ((name, after), before) in NAMES.into_iter().zip(read()).zip(before) {
        *counts.entry(name.into()).or_default() += (after - before) as f64;
    }
}

/// The system calls among `counts`, by kind.
pub fn calls(counts: &Counts) -> impl Iterator<Item = (&'static str, f64)> {
    NAMES[2..].iter().map(|&name| (name, counts[name]))
}
