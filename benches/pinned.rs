//! What the pinned pool costs without a GPU. `examples/gpu_check.rs` has the rest.
//!
//! `cargo bench --features pinned --bench pinned`

use numaheap::pinned::{Error, Event, PinnedPool, Stream, StreamId};
use std::hint::black_box;
use std::ptr::NonNull;
use std::sync::Barrier;
use std::thread;
use std::time::Instant;

const LEN: usize = 1 << 10;
const ROUNDS: usize = 11;

/// Long enough on one thread, and on each of many, for starting them not to count.
const OPERATIONS: usize = 2_000_000;

/// A simulated stream that is always idle and costs nothing, which leaves the pool's own share.
struct Idle(u64);

// SAFETY: it has no work, so every event is complete.
unsafe impl Stream for Idle {
    fn id(&self) -> StreamId {
        StreamId::new(0, 0, self.0)
    }

    fn is_owned(&self) -> bool {
        true
    }

    fn check(&self) -> Result<(), Error> {
        Ok(())
    }

    fn record(&self) -> Result<Box<dyn Event>, Error> {
        Ok(Box::new(Self(self.0)))
    }

    unsafe fn upload(&self, _: NonNull<[u8]>, _: u64) -> Result<(), Error> {
        unreachable!("the benchmark copies nothing")
    }

    unsafe fn download(&self, _: u64, _: NonNull<[u8]>) -> Result<(), Error> {
        unreachable!("the benchmark copies nothing")
    }
}

// SAFETY: as above.
unsafe impl Event for Idle {
    fn is_done(&self) -> Result<bool, Error> {
        Ok(true)
    }

    fn wait(&self) -> Result<(), Error> {
        Ok(())
    }
}

/// Nanoseconds of one core for each operation: the wall-clock time, times the cores in use.
fn time<F: FnMut()>(threads: usize, count: usize, prepare: impl Fn(usize) -> F + Sync) -> f64 {
    let start = Barrier::new(threads);
    let run = |index| {
        let mut operation = prepare(index);
        operation();
        start.wait();
        let began = Instant::now();
        (0..count).for_each(|_| operation());
        (began, Instant::now())
    };
    let (began, ended): (Vec<_>, Vec<_>) = thread::scope(|scope| {
        let running = Vec::from_iter((0..threads).map(|index| scope.spawn(move || run(index))));
        running.into_iter().map(|thread| thread.join().unwrap()).unzip()
    });
    let elapsed = ended.into_iter().max().unwrap() - began.into_iter().min().unwrap();
    let cores = threads.min(thread::available_parallelism().unwrap().get());
    elapsed.as_secs_f64() * 1e9 * cores as f64 / (threads * count) as f64
}

fn main() -> Result<(), Error> {
    let pool = PinnedPool::builder().build()?;
    pool.alloc(LEN)?;
    let pool = &pool;
    // SAFETY: the block is freed once, and never used.
    let malloc = || unsafe { libc::free(black_box(libc::malloc(black_box(LEN)))) };
    let alloc = || _ = black_box(pool.alloc(black_box(LEN)).unwrap().as_ptr());
    let release = |index| {
        let stream = pool.stream(Idle(index as u64)).unwrap();
        move || stream.release(pool.alloc(black_box(LEN)).unwrap()).unwrap()
    };
    let names = ["malloc and free", "allocate and drop", "allocate and release (simulated stream)"];

    println!("1 KiB. Median of {ROUNDS} interleaved rounds, and the range, in ns of one core.\n");
    println!("| Work | Threads | Time | Range | Against malloc |\n|---|---|---|---|---|");
    let mut samples: [[Vec<f64>; 3]; 2] = Default::default();
    for _ in 0..ROUNDS {
        for (samples, threads) in samples.iter_mut().zip([1, 32]) {
            samples[0].push(time(threads, OPERATIONS, |_| malloc));
            samples[1].push(time(threads, OPERATIONS, |_| alloc));
            samples[2].push(time(threads, OPERATIONS / 10, release));
        }
    }
    for (samples, threads) in samples.iter_mut().zip([1, 32]) {
        samples.iter_mut().for_each(|times| times.sort_by(f64::total_cmp));
        for (name, times) in names.iter().zip(&*samples) {
            let [least, median, most] = [0, ROUNDS / 2, ROUNDS - 1].map(|rank| times[rank]);
            let ratio = median / samples[0][ROUNDS / 2];
            println!("| {name} | {threads} | {median:.1} | {least:.1}–{most:.1} | {ratio:.2}× |");
        }
    }
    Ok(())
}
