//! Scopes, `reserve_on`, and `realloc` of placed blocks.
//!
//! On one node, this still shows that they work.

use crate::machine::*;
use crate::support::kernel::count_faults;
use crate::support::*;
use numaheap::{Error, reserve_on, with_interleave, with_node};

/// Runs `test` on a thread of the first node, with that and the last.
fn from_the_first_node(test: fn(u32, u32)) {
    in_child(|| {
        let nodes = allowed_nodes();
        move_to(nodes[0]);
        test(nodes[0], nodes[nodes.len() - 1]);
    });
}

#[test]
fn a_scope_places_blocks_of_every_size_whoever_writes_them() {
    from_the_first_node(|here, there| {
        allocates_on(here);
        with_node(there, || allocates_on(there)).unwrap();
        allocates_on(here);
        let unwritten = with_node(here, || SIZES.map(Block::new)).unwrap();
        let writer = worker_on(*kernel::nodes("has_cpu").last().unwrap());
        for block in writer.run(|| unwritten.map(Block::fill)) {
            Census::of([&block]).assert_on(here, block.size());
        }
    });
}

#[test]
fn scopes_nest_and_end_on_a_panic_and_with_their_thread() {
    from_the_first_node(|here, there| {
        let is_on = |node, when| {
            [64, CHUNK].map(|size| Census::of([&Block::filled(size)]).assert_on(node, when))
        };
        with_node(there, || {
            with_node(here, || is_on(here, "in the inner scope")).unwrap();
            is_on(there, "after it");
            let leave = || with_interleave(|| std::panic::resume_unwind(Box::new(())));
            std::panic::catch_unwind::<_, ()>(leave).unwrap_err();
            is_on(there, "after a panic");
            on_thread(|| is_on(here, "on another thread"));
        })
        .unwrap();
        is_on(here, "after all scopes");
    });
}

#[test]
fn a_scope_interleaves() {
    let Some(nodes) = full_nodes(2) else { return };
    in_child(|| {
        move_to(nodes[0]);
        with_interleave(|| allocates_across(&nodes));
        allocates_on(nodes[0]);
    });
}

/// Grows a block that is placed on `node` through every kind of size, and shrinks it again.
pub fn stays_when_resized(node: u32, census: impl Fn(&Block) -> Census) {
    let mut block = with_node(node, || Block::filled(24)).unwrap();
    let mut obstacles = Vec::new();
    for size in [100, 5 * KIB, 200 * KIB, MIB, 9 * MIB, 40 * MIB, 2 * MIB, 64 * KIB, 10] {
        obstacles.push(with_node(node, || Block::new(block.size())));
        block.resize(size);
        block.verify();
        block = block.fill();
        census(&block).assert_on(node, size);
    }
}

#[test]
fn realloc_keeps_a_placed_block_on_its_node() {
    from_the_first_node(|here, there| {
        stays_when_resized(there, |block| Census::of([block]));
        with_node(here, || stays_when_resized(there, |block| Census::of([block]))).unwrap();
    });
}

#[test]
fn a_reserve_on_a_node_serves_a_scope_and_the_threads_there() {
    from_the_first_node(|_, there| {
        let fill = move || {
            let (held, faults) = count_faults(|| [CHUNK; 3].map(Block::filled));
            check!(faults, < 64);
            Census::of(&held).assert_on(there, "reserved chunks");
            held
        };
        reserve_on(there, 48 * MIB).unwrap();
        let _held = with_node(there, fill).unwrap();
        if !cpus(there).is_empty() {
            worker_on(there).run(fill);
        }
    });
}

#[test]
fn a_node_that_is_missing_or_too_small_is_an_error() {
    from_the_first_node(|_, there| {
        assert!(matches!(with_node(777, || panic!()), Err(Error::NoSuchNode { node: 777, .. })));
        assert!(matches!(reserve_on(777, MIB), Err(Error::NoSuchNode { node: 777, .. })));
        let whole = memory(there, "MemTotal");
        assert!(matches!(reserve_on(there, whole), Err(Error::OutOfMemory { .. })));
    });
}
