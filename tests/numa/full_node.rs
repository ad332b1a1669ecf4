//! A full node spills to the nearest allowed one, and nobody is killed while one has room.

use crate::machine::*;
use crate::support::*;
use numaheap::stats;

/// The last of at least `count` nodes, if it is small enough to fill without hurting anyone.
fn small_node(count: usize) -> Option<u32> {
    let node = full_nodes(count)?.pop()?;
    if memory(node, "MemTotal") > GIB {
        skip("it would fill a node of more than a gigabyte");
        return None;
    }
    Some(node)
}

/// Fills blocks that need 128 MiB more than `node` has free.
fn overfill(node: u32, size: usize) -> Vec<Block> {
    let touched = |_| {
        let block = Block::new(size);
        // SAFETY: each byte is within the block.
        (0..size)
            .step_by(4 * KIB)
            .for_each(|offset| unsafe { block.start().add(offset).write_volatile(1) });
        block
    };
    (0..(memory(node, "MemFree") + 128 * MIB).div_ceil(size)).map(touched).collect()
}

#[track_caller]
fn assert_spilled(census: &Census, from: u32, to: u32) {
    check!(census.bytes_on(from), > memory(from, "MemTotal") / 10 * 7, "{census:?}");
    check!(census.bytes_on(to), > 100 * MIB, "{census:?}");
    check!(census.percent_on(from) + census.percent_on(to), >= 98, "{census:?}");
}

#[test]
fn blocks_spill_to_the_nearest_node_and_come_home_when_there_is_room() {
    let Some(node) = small_node(2) else { return };
    for size in [CHUNK, 64 * KIB, 64 * MIB] {
        in_child(|| {
            move_to(node);
            let held = overfill(node, size);
            assert_spilled(&Census::of(&held), node, neighbours(node)[0]);
            check!(stats().spills, > 0);
            // Those that have spilled go first, while the heap has room to keep what is freed.
            held.into_iter().rev().for_each(drop);
            let _soon = blocks(MIB, size);
            Census::of(&blocks(128 * MIB, size))
                .assert_on(node, format_args!("later blocks of {size}"));
        });
    }
}

#[test]
fn growing_vectors_spill_too() {
    let Some(node) = small_node(2) else { return };
    in_child(|| {
        move_to(node);
        let grown = |_| {
            let mut vector = Vec::new();
            (0..CHUNK / (64 * KIB)).for_each(|_| vector.resize(vector.len() + 64 * KIB, 1_u8));
            vector
        };
        let held = Vec::from_iter((0..(memory(node, "MemFree") + 160 * MIB) / CHUNK).map(grown));
        check!(stats().spills, >= 10, "of {} vectors", held.len());
    });
}

#[test]
fn one_block_larger_than_a_node_spills() {
    let Some(node) = small_node(2) else { return };
    in_child(|| {
        move_to(node);
        let held = overfill(node, memory(node, "MemFree") + 160 * MIB);
        assert_spilled(&Census::of(&held), node, neighbours(node)[0]);
        check!(stats().spills, > 0);
    });
}

#[test]
fn our_own_free_memory_is_used_or_given_back_before_anything_spills() {
    let Some(node) = small_node(2) else { return };
    Child::new().with("DECAY", "never").run(|| {
        move_to(node);
        let total = memory(node, "MemFree") / 10 * 7;
        let sleeper = worker_on(node);
        // The holes between the survivors are too small for a chunk.
        let _survivors = sleeper.run(move || {
            let mut held: Vec<_> = (0..total / MIB).map(|_| Block::new(MIB)).collect();
            held.retain(|block| (block.start().addr() / MIB).is_multiple_of(8));
            held
        });
        Census::of(&blocks(total / 10 * 8, CHUNK)).assert_on(node, "chunks");
        assert_eq!(stats().spills, 0);
    });
}

#[test]
fn a_spill_keeps_to_the_nodes_of_membind() {
    let Some(node) = small_node(3) else { return };
    let farthest = neighbours(node).pop().unwrap();
    Child::new().with_policy(libc::MPOL_BIND, &[node, farthest]).run(|| {
        move_to(node);
        assert_spilled(&Census::of(&overfill(node, CHUNK)), node, farthest);
    });
}

#[test]
fn a_spill_keeps_to_the_listed_nodes_while_they_have_room() {
    let Some(node) = small_node(3) else { return };
    let farthest = neighbours(node).pop().unwrap();
    Child::new().with("PLACEMENT", format!("{node},{farthest}")).run(|| {
        move_to(node);
        assert_spilled(&Census::of(&overfill(node, CHUNK)), node, farthest);
    });
}

#[test]
fn untouched_capacity_does_not_get_a_process_killed_under_membind() {
    let Some(node) = small_node(2) else { return };
    Child::new().with_policy(libc::MPOL_BIND, &[node]).run(|| {
        let begun = |_| {
            let mut block = Block::new(CHUNK);
            block.write_up_to(10);
            block
        };
        let held: Vec<_> = (0..2 * GIB / CHUNK).map(begun).collect();
        held.iter().for_each(Block::verify);
        assert!(numaheap::reserve(GIB).is_err());
    });
}
