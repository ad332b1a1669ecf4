//! Small blocks that cross threads, and threads that come and go.

use std::hint::black_box;
use std::sync::mpsc;
use std::thread;

use fastrand::Rng;

use crate::block::{Block, churn, table};
use crate::run::in_parallel;
use crate::{Checksum, KIB, Run};

/// Times pairs of threads: one produces items, the other consumes them, with up to `queue` between.
pub fn pipelines<T: Send>(
    run: &mut Run,
    items: usize,
    queue: usize,
    produce: impl Fn(&mut Rng) -> T + Sync,
    consume: impl Fn(T) -> usize + Sync,
) -> Checksum {
    let (pairs, items) = (run.threads.div_ceil(2), run.share(items));
    let pair = |seed: usize| {
        let (sender, receiver) = mpsc::sync_channel(queue);
        thread::scope(|scope| {
            let consumer = scope.spawn(|| receiver.into_iter().map(&consume).collect());
            let mut rng = Rng::with_seed(seed as u64);
            (0..items).for_each(|_| sender.send(produce(&mut rng)).unwrap());
            drop(sender);
            consumer.join().unwrap()
        })
    };
    run.timed(|| in_parallel::<_, Checksum, _>(0..pairs, pair))
}

/// Runs `work` on a new thread, and waits until that thread has gone.
fn on_new_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join().unwrap())
}

fn blocks(count: usize, rng: &mut Rng) -> Vec<Block> {
    (0..count).map(|_| Block::random(rng, 16, 512)).collect()
}

/// Producers make small blocks and consumers free them. They travel a thousand at a time, so that
/// the channel is not what is measured.
pub fn handoff(run: &mut Run) -> Checksum {
    let consume = |batch: Vec<Block>| batch.into_iter().map(|block| block.read()).sum();
    pipelines(run, 5000, 16, |rng| blocks(1000, rng), consume)
}

/// Threads start, use 500 blocks, hand 50 of them to their parent and exit.
pub fn short_threads(run: &mut Run) -> Checksum {
    let count = run.share(1500);
    run.on_each_thread(|rng| {
        let mut task = || {
            let mut blocks = blocks(500, rng);
            blocks.truncate(50);
            blocks
        };
        let results = (0..count).flat_map(|_| on_new_thread(&mut task));
        results.map(|block| block.read()).collect()
    })
}

/// A server after Larson and Krishnan's: a worker replaces a client's blocks at random for a while,
/// then exits and leaves them to the next worker.
pub fn server(run: &mut Run) -> Checksum {
    let workers = run.share(120);
    let make = |rng: &mut Rng| Block::new(rng.usize(8..KIB), rng.u8(..));
    run.on_each_thread(|rng| {
        let mut client = table(5000, rng, make);
        let mut serve = || churn(&mut client, 50_000, rng, make);
        (0..workers).map(|_| on_new_thread(&mut serve)).collect()
    })
}

/// Each thread writes over and over to tiny blocks of its own. This is slow if the allocator puts
/// two threads' blocks in one cache line.
pub fn false_active(run: &mut Run) -> Checksum {
    let count = run.share(COUNTERS);
    run.on_each_thread(|_| scribble(count))
}

/// The same, after each thread has freed one of a row of blocks that the main thread made. This is
/// slow if the allocator lets the thread keep that block.
pub fn false_passive(run: &mut Run) -> Checksum {
    let count = run.share(COUNTERS);
    let gifts: Vec<_> = (0..run.threads).map(Box::new).collect();
    run.timed(|| {
        in_parallel(gifts, |gift| {
            drop(black_box(gift));
            scribble(count)
        })
    })
}

const COUNTERS: usize = 200_000;

fn scribble(counters: usize) -> Checksum {
    let count_up = |start: usize| {
        let mut counter = Box::new(start);
        let counter = black_box(&raw mut *counter);
        // SAFETY: the box is alive and this thread's own. Volatile keeps each access in memory.
        unsafe {
            (0..1000).for_each(|_| counter.write_volatile(counter.read_volatile() + 1));
            counter.read()
        }
    };
    (0..counters).map(count_up).collect()
}
