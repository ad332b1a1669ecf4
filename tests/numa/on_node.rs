//! `OnNode` keeps collections on its node, whichever thread grows them.
//!
//! On one node, this still shows that the collections work.

use crate::machine::*;
use crate::support::*;
use allocator_api2::alloc::{Allocator, Layout};
use allocator_api2::{boxed::Box, vec::Vec};
use numaheap::OnNode;

/// Runs `test` for each node that has memory, on a thread of the first node.
fn for_each_node(test: fn(u32, OnNode)) {
    in_child(|| {
        kernel::move_to_cpu(kernel::allowed_cpus()[0]);
        // Only the handle that allocates first has its `Config` in force.
        drop(Block::new(1));
        for node in allowed_nodes() {
            test(node, OnNode::new(node).unwrap());
        }
    });
}

#[test]
fn a_vector_stays_on_its_node_as_it_grows_and_shrinks() {
    for_each_node(|node, allocator| {
        let mut vector = Vec::new_in(allocator);
        vector.push([7_u8; 256]);
        while size_of_val(&vector[..]) < 64 * MIB {
            vector.extend_from_within(..);
            Census::of_slice(&vector).assert_on(node, vector.len());
        }
        while vector.len() > 1 {
            vector.truncate(vector.len() / 4);
            vector.shrink_to_fit();
            Census::of_slice(&vector).assert_on(node, vector.len());
            assert_eq!(vector.last(), Some(&[7; 256]));
        }
    });
}

#[test]
fn boxes_are_on_their_node_and_do_not_mix_with_other_blocks() {
    for_each_node(|node, allocator| {
        let local = Census::of([&Block::filled(CHUNK)]);
        for _ in 0..3 {
            let boxes: Vec<_> =
                (0..2000).map(|number| Box::new_in([number; 8], allocator)).collect();
            Census::of_ranges(boxes.iter().map(|it| it.as_ptr().addr()..it.as_ptr().addr() + 1))
                .assert_on(node, "boxes");
            assert!((0..).zip(&boxes).all(|(number, it)| **it == [number; 8]));
            drop(boxes);
            let here = kernel::nodes("has_memory")
                .into_iter()
                .max_by_key(|&it| local.bytes_on(it))
                .unwrap();
            Census::of(&blocks(2000 * 32, 32)).assert_on(here, "ordinary blocks");
        }
    });
}

#[test]
fn a_hash_map_stays_on_its_node_and_can_die_on_another_thread() {
    for_each_node(|node, allocator| {
        let live = numaheap::stats().live;
        let mut map = hashbrown::HashMap::with_hasher_in(std::hash::RandomState::new(), allocator);
        (0..30_000_u64).for_each(|key| assert!(map.insert(key, 3 * key).is_none()));
        assert!(map.iter().all(|(key, &value)| value == 3 * key));
        let addresses = map.values().map(|value| std::ptr::from_ref(value).addr());
        Census::of_ranges(addresses.map(|address| address..address + 1)).assert_on(node, "the map");
        on_thread(|| drop(map));
        check!(numaheap::stats().live.abs_diff(live), < 16 * KIB);
    });
}

#[test]
fn empty_aligned_zeroed_and_impossible_requests_follow_the_contract() {
    for_each_node(|_, allocator| {
        let sizes = [0, 1, 100, 5 * KIB, 260 * KIB, 300 * KIB];
        let layouts = || {
            sizes.into_iter().flat_map(|size| {
                [1, 64, 4 * KIB, 4 * MIB].map(|align| Layout::from_size_align(size, align).unwrap())
            })
        };
        for (old, new) in layouts()
            .flat_map(|old| layouts().map(move |new| (old, new)))
            .filter(|(old, new)| old.size() <= new.size())
        {
            // SAFETY: each block is used within its size, and passed on with its own layout.
            unsafe {
                let block = allocator.allocate(old).unwrap().cast::<u8>();
                block.write_bytes(1, old.size());
                let grown = allocator.grow_zeroed(block, old, new).unwrap().as_mut();
                assert_eq!(grown.as_ptr().addr() % new.align(), 0);
                let (kept, added) = grown[..new.size()].split_at(old.size());
                assert!(
                    kept == vec![1; kept.len()] && added == vec![0; added.len()],
                    "{old:?} to {new:?}"
                );
                let shrunk =
                    allocator.shrink(std::ptr::NonNull::from(grown).cast(), new, old).unwrap();
                assert_eq!(shrunk.addr().get() % old.align(), 0);
                assert!(shrunk.as_ref()[..old.size()] == vec![1; old.size()], "{new:?} to {old:?}");
                allocator.deallocate(shrunk.cast(), old);
            }
        }
        assert!(Vec::<u8, _>::new_in(allocator).try_reserve(1 << 60).is_err());
    });
}

#[test]
fn a_node_that_does_not_exist_is_an_error_that_lists_those_that_do() {
    let nodes: std::vec::Vec<_> = allowed_nodes().iter().map(u32::to_string).collect();
    for node in [777, 1 << 16, u32::MAX] {
        let message = OnNode::new(node).unwrap_err().to_string();
        assert!(message.contains(&node.to_string()), "{message}");
        assert!(message.ends_with(&nodes.join(", ")), "{message}");
    }
}
