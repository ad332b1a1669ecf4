//! What an operation on numaheap costs its thread in locks and system calls, as threads are added.
//!
//! Unlike times, these counts say something of many cores on a machine that has few.

mod scenarios;
mod tally;

use std::path::Path;
use std::process::Command;
use std::sync::Barrier;
use std::thread;

pub use scenarios::{SCENARIOS, Scenario};
pub use tally::{Counts, LOCKS, MAX_THREADS, WAITS, calls};

/// The CPU time of the threads, among the counts.
pub const NANOSECONDS: &str = "nanoseconds";

const NO_MEMORY: &str = "the heap refused a block";

/// One of a scenario's threads.
pub struct Worker<'a> {
    index: usize,
    together: &'a Barrier,
    operations: usize,
    counts: Counts,
}

impl Worker<'_> {
    /// Counts `work` as so many operations. It starts when all threads are ready, and returns when
    /// all are done.
    fn count(&mut self, operations: usize, work: impl FnOnce()) {
        let mut nanoseconds = 0.0;
        self.together.wait();
        tally::during(&mut self.counts, || {
            let start = cpu_nanoseconds();
            work();
            nanoseconds = cpu_nanoseconds() - start;
        });
        self.together.wait();
        self.operations += operations;
        // A thread that only looks on would add the cost of reading the clock.
        if self.operations > 0 {
            *self.counts.entry(NANOSECONDS.into()).or_default() += nanoseconds;
        }
    }
}

fn cpu_nanoseconds() -> f64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes to `time` alone.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &raw mut time) };
    time.tv_sec as f64 * 1e9 + time.tv_nsec as f64
}

/// Runs a scenario in this process, and returns the counts for one operation.
pub fn run(&(_, work): &Scenario, threads: usize) -> Counts {
    let together = &Barrier::new(threads);
    let run = |index| {
        let mut worker = Worker { index, together, operations: 0, counts: Counts::new() };
        work(&mut worker);
        worker
    };
    let workers = thread::scope(|scope| {
        let threads = Vec::from_iter((0..threads).map(|index| scope.spawn(move || run(index))));
        Vec::from_iter(threads.into_iter().map(|thread| thread.join().unwrap()))
    });
    let operations: usize = workers.iter().map(|worker| worker.operations).sum();
    let mut all = Counts::new();
    for (name, count) in workers.into_iter().flat_map(|worker| worker.counts) {
        *all.entry(name).or_default() += count / operations as f64;
    }
    all
}

/// The same on a fresh heap, in a process of this package's `program`. There are no counts if the
/// machine has too little memory.
pub fn measure(program: &Path, scenario: &str, threads: usize) -> Option<Counts> {
    let mut command = Command::new(program);
    let output = command.args([scenario, &threads.to_string()]).output().expect("cannot start");
    let errors = String::from_utf8_lossy(&output.stderr);
    (!errors.contains(NO_MEMORY)).then(|| {
        assert!(output.status.success(), "{command:?} failed: {}\n{errors}", output.status);
        serde_json::from_slice(&output.stdout).expect("no counts")
    })
}
