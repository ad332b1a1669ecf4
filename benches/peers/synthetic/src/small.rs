//! Small and medium blocks that stay on the thread that made them.

use std::hint::black_box;

use fastrand::Rng;

use crate::block::{Block, churn, table};
use crate::{Checksum, KIB, MIB, Run, latency};

/// Blocks of 8 bytes to 1 KiB are replaced at random.
pub fn small_churn(run: &mut Run) -> Checksum {
    let count = run.share(8_000_000);
    let make = |rng: &mut Rng| Block::random(rng, 8, KIB);
    run.on_each_thread(|rng| churn(&mut table(4096, rng, make), count, rng, make))
}

/// Blocks of 1-256 KiB are replaced at random.
pub fn medium_churn(run: &mut Run) -> Checksum {
    let count = run.share(600_000);
    let make = |rng: &mut Rng| Block::random(rng, KIB, 256 * KIB);
    run.on_each_thread(|rng| churn(&mut table(256, rng, make), count, rng, make))
}

struct Tree {
    value: usize,
    children: Option<(Box<Tree>, Box<Tree>)>,
}

impl Tree {
    fn new(depth: u32, value: usize) -> Box<Self> {
        let child = |side| Self::new(depth - 1, 2 * value + side);
        let children = (depth > 0).then(|| (child(0), child(1)));
        Box::new(Self { value, children })
    }

    fn sum(&self) -> usize {
        let children = self.children.as_ref();
        self.value + children.map_or(0, |(left, right)| left.sum() + right.sum())
    }
}

/// Binary trees of 31 to 131,071 nodes are built, walked and dropped beside one that lives on.
pub fn trees(run: &mut Run) -> Checksum {
    let nodes_per_depth = run.share(2 << 20);
    run.on_each_thread(|rng| {
        let mut build = |depth| black_box(Tree::new(depth, rng.usize(..1000)));
        let lasting = build(16);
        let mut sum = Checksum::default();
        for depth in [4, 8, 12, 16] {
            for _ in 0..nodes_per_depth >> (depth + 1) {
                sum.add(build(depth).sum());
            }
        }
        sum.add(lasting.sum());
        sum
    })
}

/// The heap fills, is read in the order of allocation, and loses four blocks in five at random,
/// over and over and with shifting sizes. So new blocks land among scattered survivors, and the
/// reading shows how well they were placed.
pub fn aged(run: &mut Run) -> Checksum {
    const SIZES: [(usize, usize); 4] = [(16, 128), (64, 512), (16, 64), (32, 2 * KIB)];
    let full = run.share(150_000);
    run.on_each_thread(|rng| {
        let mut blocks = Vec::with_capacity(full);
        let mut sum = Checksum::default();
        for &(min, max) in SIZES.iter().cycle().take(12) {
            blocks.resize_with(full, || Block::random(rng, min, max));
            for _ in 0..2 {
                sum.add(black_box(&blocks).iter().map(Block::read).sum());
            }
            rng.shuffle(&mut blocks);
            blocks.truncate(full / 5);
        }
        sum
    })
}

/// The heap grows to some 250 MiB for each core and loses all but a sixteenth at random, twice.
/// Nearly all blocks are under 1 KiB, but half of the bytes are in buffers. Every call is timed.
pub fn swell(run: &mut Run) -> Checksum {
    latency::time_every_call();
    let full = run.share(200_000);
    let make = |rng: &mut Rng| match rng.u16(..4096) {
        0 => Block::random(rng, 256 * KIB, 8 * MIB),
        1..64 => Block::random(rng, KIB, 128 * KIB),
        _ => Block::random(rng, 16, KIB),
    };
    run.on_each_thread(|rng| {
        let mut blocks = Vec::with_capacity(full);
        let mut sum = Checksum::default();
        for _ in 0..2 {
            blocks.resize_with(full, || make(rng));
            rng.shuffle(&mut blocks);
            blocks.drain(full / 16..).for_each(|block| sum.add(block.read()));
        }
        sum
    })
}

/// Allocates 64 bytes, fills them and frees them: the shortest path through an allocator.
pub fn cached(run: &mut Run) -> Checksum {
    run.per_operation(|index| black_box(&mut *Box::new([index; 8]))[0])
}

/// The same loop on the stack, to show how the machine itself scales.
pub fn cached_no_alloc(run: &mut Run) -> Checksum {
    run.per_operation(|index| black_box(&mut [index; 8])[0])
}
