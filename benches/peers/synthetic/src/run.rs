//! One run of one workload: its threads, its stopwatch and the figures that it reports.

use std::time::{Duration, Instant};
use std::{fs, mem, thread};

use fastrand::Rng;

use crate::{KIB, latency};

/// How long an operation is repeated. A fixed count would not do: allocators differ by four
/// orders of magnitude on one such loop.
const REPEAT_FOR: Duration = Duration::from_millis(100);

/// Operations that make up a checksum; few, since the slowest take a millisecond each.
const BATCH: usize = 64;

/// The clock is read after ever more batches, up to this many, so that reading it costs nothing.
const MAX_BATCHES: usize = 256;

const STATUS: &str = "/proc/self/status";

/// A digest of a sequence of numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Checksum(u64);

impl Checksum {
    /// Appends a number. This is two cheap instructions, since it runs inside the timed loops.
    #[inline]
    pub fn add(&mut self, value: usize) {
        self.0 = self.0.rotate_left(7).wrapping_add(value as u64);
    }
}

impl FromIterator<usize> for Checksum {
    fn from_iter<I: IntoIterator<Item = usize>>(values: I) -> Self {
        let mut sum = Self::default();
        values.into_iter().for_each(|value| sum.add(value));
        sum
    }
}

impl FromIterator<Checksum> for Checksum {
    fn from_iter<I: IntoIterator<Item = Checksum>>(parts: I) -> Self {
        parts.into_iter().map(|part| part.0 as usize).collect()
    }
}

/// What a workload is given, and where its measurements collect.
pub struct Run {
    /// How many threads do the work.
    pub threads: usize,
    /// Prefaults this many bytes, under an allocator that can.
    pub reserve: Option<fn(usize)>,
    /// Gives free memory back to the kernel, under an allocator that can.
    pub trim: fn(),
    /// How many of the threads can run at once.
    running: usize,
    figures: Vec<(&'static str, f64)>,
}

impl Run {
    /// Prepares a run on `threads` threads, or on one for each core.
    pub fn new(threads: Option<usize>, reserve: Option<fn(usize)>, trim: fn()) -> Self {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let threads = threads.unwrap_or(cores);
        Self { threads, reserve, trim, running: threads.min(cores), figures: Vec::new() }
    }

    /// The whole of a job that gives each busy core `per_core`. With work measured out so, perfect
    /// scaling takes the same time at every thread count.
    pub fn total(&self, per_core: usize) -> usize {
        per_core * self.running
    }

    /// One thread's part of [`total`](Self::total).
    pub fn share(&self, per_core: usize) -> usize {
        self.total(per_core).div_ceil(self.threads)
    }

    /// Records a figure for the report.
    pub fn note(&mut self, name: &'static str, value: f64) {
        self.figures.retain(|figure| figure.0 != name);
        self.figures.push((name, value));
    }

    /// Records the time of `work`, and the page faults of the whole process meanwhile.
    pub fn timed<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let faults_before = faults(libc::RUSAGE_SELF);
        let start = Instant::now();
        let result = latency::sampled(work);
        let elapsed = start.elapsed();
        let faults = faults(libc::RUSAGE_SELF) - faults_before;
        self.note("seconds", elapsed.as_secs_f64());
        self.note("faults", faults as f64);
        result
    }

    /// Times `work` on every thread, each with a random sequence of its own.
    pub fn on_each_thread(&mut self, work: impl Fn(&mut Rng) -> Checksum + Sync) -> Checksum {
        let seeds = 0..self.threads as u64;
        self.timed(|| in_parallel(seeds, |seed| work(&mut Rng::with_seed(seed))))
    }

    /// Repeats `operation` on every thread, and records what one call costs a core.
    pub(crate) fn per_operation(&mut self, operation: impl Fn(usize) -> usize + Sync) -> Checksum {
        let batch = || (0..BATCH).map(&operation).collect::<Checksum>();
        let threads = 0..self.threads;
        let start = Instant::now();
        let results: Vec<(Checksum, usize)> = self.timed(|| {
            in_parallel(threads, |_| {
                let (first, mut calls) = (batch(), BATCH);
                while start.elapsed() < REPEAT_FOR {
                    for _ in 0..(calls / BATCH).min(MAX_BATCHES) {
                        assert_eq!(batch(), first, "a block lost its contents");
                        calls += BATCH;
                    }
                }
                (first, calls)
            })
        });
        let core_seconds = start.elapsed().as_secs_f64() * self.running as f64;
        let calls: usize = results.iter().map(|result| result.1).sum();
        self.note("seconds", core_seconds / calls as f64);
        results.iter().map(|result| result.0).collect()
    }

    /// Records the kernel's account of the process at this moment.
    pub(crate) fn note_footprint(&mut self) {
        let [resident, anonymous, threads] = numbers(STATUS, ["VmRSS:", "RssAnon:", "Threads:"]);
        self.note("resident_bytes", (resident * KIB) as f64);
        self.note("anonymous_bytes", (anonymous * KIB) as f64);
        self.note("threads", threads as f64);
    }

    /// Records how much of the process's anonymous memory is in huge pages at this moment.
    pub(crate) fn note_huge_share(&mut self) {
        let [all, huge] = numbers("/proc/self/smaps_rollup", ["Anonymous:", "AnonHugePages:"]);
        self.note("huge_share", huge as f64 / all as f64);
    }

    /// Ends the run, and returns its checksum and figures as one line of JSON.
    pub fn report(mut self, checksum: Checksum) -> String {
        let [peak] = numbers(STATUS, ["VmHWM:"]);
        self.note("peak_bytes", (peak * KIB) as f64);
        self.figures.extend(latency::figures());
        let figures = self.figures.iter();
        let figures: String = figures.map(|(k, v)| format!(r#", "{k}": {v}"#)).collect();
        format!(r#"{{"checksum": "{:016x}"{figures}}}"#, checksum.0)
    }
}

/// Gives each input to `work` on a thread of its own, and collects the results in order.
pub(crate) fn in_parallel<I: Send, T: Send, C: FromIterator<T>>(
    inputs: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> T + Sync,
) -> C {
    let work = &work;
    thread::scope(|scope| {
        let spawn = |input| scope.spawn(move || work(input));
        let threads: Vec<_> = inputs.into_iter().map(spawn).collect();
        threads.into_iter().map(|t| t.join().unwrap()).collect()
    })
}

/// Page faults so far, of `RUSAGE_SELF` or `RUSAGE_THREAD`.
pub(crate) fn faults(who: libc::c_int) -> usize {
    // SAFETY: `rusage` is plain integers, and the call writes to it alone.
    let usage = unsafe {
        let mut usage = mem::zeroed();
        assert_eq!(libc::getrusage(who, &mut usage), 0);
        usage
    };
    (usage.ru_minflt + usage.ru_majflt) as usize
}

/// The numbers that follow these labels in a file.
fn numbers<const N: usize>(path: &str, labels: [&str; N]) -> [usize; N] {
    let text = fs::read_to_string(path).expect("/proc is mounted");
    labels.map(|label| {
        let mut words = text.split_whitespace().skip_while(|word| *word != label);
        words.nth(1).and_then(|n| n.parse().ok()).expect(label)
    })
}
