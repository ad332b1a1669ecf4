//! Workloads that measure memory alone. Each fixes its own number of threads.

use std::sync::Barrier;
use std::time::Duration;
use std::{iter, thread};

use fastrand::Rng;

use crate::block::Block;
use crate::run::in_parallel;
use crate::{Checksum, KIB, MIB, Run};

/// A thousand threads are alive at once, each holding eight blocks of 16 bytes to 4 KiB.
pub fn many_threads(_: &mut Run) -> Checksum {
    const THREADS: usize = 1000;
    let all_alive = Barrier::new(THREADS);
    in_parallel(0..THREADS as u64, |seed| {
        let mut rng = Rng::with_seed(seed);
        let blocks = [(); 8].map(|()| Block::random(&mut rng, 16, 4 * KIB));
        all_alive.wait();
        blocks.iter().map(Block::read).collect::<Checksum>()
    })
}

/// The main thread holds 550 KiB in blocks of 16 bytes to 1 KiB.
pub fn small_program(run: &mut Run) -> Checksum {
    let mut rng = Rng::with_seed(0);
    let blocks = hold(550 * KIB, || Block::random(&mut rng, 16, KIB));
    run.note_footprint();
    blocks.iter().map(Block::read).collect()
}

/// The program fills 1 GiB with blocks of 4 KiB, frees all but one in 33, trims if its allocator
/// can, and does next to nothing for 12 s.
pub fn survivors(run: &mut Run) -> Checksum {
    let mut blocks = hold(1024 * MIB, || Block::new(4 * KIB, 1));
    let mut indices = 0_usize..;
    blocks.retain(|_| indices.next().is_some_and(|index| index.is_multiple_of(33)));
    blocks.shrink_to_fit();
    (run.trim)();
    for _ in 0..1200 {
        drop(Block::new(4 * KIB, 1));
        thread::sleep(Duration::from_millis(10));
    }
    run.note_footprint();
    blocks.iter().map(Block::read).collect()
}

/// The program frees 2 GiB, half in 8 MiB chunks and half in blocks of up to 64 KiB, and sleeps
/// for 15 s.
pub fn idle(run: &mut Run) -> Checksum {
    let mut rng = Rng::with_seed(0);
    let chunks = hold(1024 * MIB, || Block::new(8 * MIB, rng.u8(..)));
    let blocks = hold(1024 * MIB, || Block::random(&mut rng, 64, 64 * KIB));
    let sum = chunks.into_iter().chain(blocks).map(|b| b.read()).collect();
    thread::sleep(Duration::from_secs(15));
    run.note_footprint();
    sum
}

/// Makes blocks until they add up to `bytes`.
fn hold(bytes: usize, mut make: impl FnMut() -> Block) -> Vec<Block> {
    let mut held = 0;
    iter::from_fn(|| {
        let block = (held < bytes).then(&mut make)?;
        held += block.size();
        Some(block)
    })
    .collect()
}
