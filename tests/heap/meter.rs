//! `thread_stats()` counts exactly what the calling thread does.

use crate::support::*;
use numaheap::thread_stats;

/// What `work` allocates and frees.
fn metered<T>(work: impl FnOnce() -> T) -> (T, [usize; 2]) {
    let (before, result, after) = (thread_stats(), work(), thread_stats());
    (result, [after.allocated - before.allocated, after.freed - before.freed].map(|it| it as usize))
}

#[test]
fn each_size_counts_through_hits_and_misses() {
    for size in [1, 100, 5 * KIB, 100 * KIB, CHUNK + 1, 40 * MIB] {
        let count = (64 * MIB / size).min(5000);
        let mut held = Vec::with_capacity(count);
        let make = |index| if index % 2 == 0 { Block::new(size) } else { Block::zeroed(size) };
        assert_eq!(metered(|| held.extend((0..count).map(make))).1, [count * size, 0]);
        assert_eq!(metered(|| held.clear()).1, [0, count * size]);
    }
}

#[test]
fn a_resize_counts_on_both_sides_and_a_failure_on_neither() {
    let mut block = Block::new(10);
    for size in [12, 50 * KIB, CHUNK, 2 * CHUNK, 20] {
        let before = block.size();
        assert_eq!(metered(|| block.resize(size)).1, [size, before]);
    }
    assert_eq!(metered(|| block.try_resize(1 << 60)), (false, [0, 0]));
    assert_eq!(metered(|| Block::try_new(1 << 60).is_some()), (false, [0, 0]));
}

#[test]
fn a_block_counts_for_the_thread_that_frees_it_and_a_new_thread_starts_afresh() {
    let block = on_thread(|| Block::new(MIB));
    let (first, counted) = on_thread(|| (thread_stats(), metered(|| drop(block)).1));
    check!(first.allocated, < 64 * KIB as u64);
    assert_eq!(counted, [0, MIB]);
}
