//! Workloads that measure memory alone. Each fixes its own number of threads.

use std::hint::black_box;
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

/// A thousand buffers of 8 MiB hold a few bytes each: the worst case for prefaulting.
pub fn untouched(_: &mut Run) -> Checksum {
    let buffer = |index: usize| {
        let mut buffer = Vec::with_capacity(8 * MIB);
        buffer.extend(index.to_le_bytes());
        buffer
    };
    let buffers = black_box(Vec::from_iter((0..1000).map(buffer)));
    buffers.iter().map(|buffer| usize::from(buffer[0])).collect()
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
