//! A node that is full of clean page cache is not full.
//!
//! These tests run as root in a guest, where `fill-cache` is.

use crate::machine::*;
use crate::support::*;
use numaheap::stats;
use std::process::Command;

/// Runs `test` in a child on the last node, which has just been filled.
fn on_a_cached_node(test: impl FnOnce(u32)) {
    let Some(node) = full_nodes(2).and_then(|mut nodes| nodes.pop()) else { return };
    if std::env::var_os("HEAP_TESTS_TURN").is_none() {
        let Ok(status) = Command::new("fill-cache").arg(node.to_string()).status() else {
            return skip("it must run in a guest");
        };
        assert!(status.success());
    }
    let before = costs();
    in_child(|| {
        move_to(node);
        check!(memory(node, "MemFree"), < memory(node, "MemTotal") / 7);
        test(node);
    });
    let [dropped, moved] = [0, 1].map(|it| (costs()[it] - before[it]) * kernel::page_size() / MIB);
    println!("{dropped} MiB of cache were dropped, and {moved} MiB of pages moved");
}

/// The pages that the kernel has reclaimed from files, and those that it has moved.
fn costs() -> [usize; 2] {
    let all = std::fs::read_to_string("/proc/vmstat").unwrap();
    let count = |key| all.lines().find_map(|line| line.strip_prefix(key)?.parse().ok()).unwrap();
    ["pgsteal_file ", "pgmigrate_success "].map(count)
}

fn cache(node: u32) -> usize {
    memory(node, "Active(file)") + memory(node, "Inactive(file)")
}

#[test]
fn large_blocks_push_out_as_much_as_they_need() {
    on_a_cached_node(|node| {
        let before = cache(node);
        let held = blocks(200 * MIB, 100 * MIB);
        check!(Census::of(&held).percent_on(node), >= 95, "{:?}", [0, 1].map(|it| Census::of([&held[it]])));
        check!(before - cache(node), < 400 * MIB);
        assert_eq!(stats().spills, 0);
    });
}

#[test]
fn chunks_and_small_blocks_do_too() {
    on_a_cached_node(|node| {
        for size in [CHUNK, 4 * KIB] {
            let held = blocks(96 * MIB, size).leak();
            let census = Census::of(&*held);
            check!(census.percent_on(node), >= 98, "of {size} bytes: {census:?}");
        }
        assert_eq!(stats().spills, 0);
    });
}

#[test]
fn blocks_that_are_all_taken_first_do_too() {
    on_a_cached_node(|node| {
        let held = [50 * MIB; 4].map(Block::new).map(Block::fill);
        check!(Census::of(&held).percent_on(node), >= 95);
    });
}

#[test]
fn placed_and_reserved_memory_does_too() {
    on_a_cached_node(|node| {
        move_to(full_nodes(2).unwrap()[0]);
        let table = numaheap::with_node(node, || Block::filled(100 * MIB)).unwrap();
        numaheap::reserve_on(node, 64 * MIB).unwrap();
        let reserved = numaheap::with_node(node, || Block::new(64 * MIB)).unwrap();
        for census in [&table, &reserved].map(|it| Census::of([it])) {
            check!(census.percent_on(node), >= 95, "{census:?}");
        }
    });
}

#[test]
fn beyond_the_cache_a_spill_is_counted_and_nobody_is_killed() {
    on_a_cached_node(|node| {
        let total = memory(node, "MemTotal");
        let held = blocks(total + 100 * MIB, 100 * MIB);
        let census = Census::of(&held);
        check!(census.bytes_on(node), > total / 10 * 7, "{census:?}");
        check!(stats().spills, > 0);
    });
}
