//! Nodes that have CPUs and no memory, or memory and no CPUs.

use crate::machine::*;
use crate::support::*;

/// A node in the first of the kernel's lists and not in the second.
fn node_with(has: &str, lacks: &str) -> Option<u32> {
    let node = kernel::nodes(has).into_iter().find(|node| !kernel::nodes(lacks).contains(node));
    if node.is_none() {
        skip(&format!("no node is in {has} and not in {lacks}"));
    }
    node
}

#[test]
fn a_thread_on_a_node_without_memory_gets_the_nearest_with_cpus() {
    let Some(node) = node_with("has_cpu", "has_memory") else { return };
    in_child(|| {
        move_to(node);
        allocates_on(neighbours(node).into_iter().find(|&it| !cpus(it).is_empty()).unwrap());
    });
}

#[test]
fn a_node_without_cpus_can_be_listed_and_gives_memory_back() {
    let Some(node) = node_with("has_memory", "has_cpu") else { return };
    Child::new().with("PLACEMENT", node.to_string()).with("DECAY", "200ms").run(|| {
        allocates_on(node);
        Census::of(&blocks(128 * MIB, CHUNK)).assert_on(node, "chunks");
        eventually("idle memory has gone back", || kernel::resident() < 8 * MIB);
    });
}

#[test]
fn interleaving_leaves_out_nodes_without_memory_or_cpus() {
    let Some(_) = node_with("has_cpu", "has_memory") else { return };
    let Some(nodes) = full_nodes(1) else { return };
    Child::new().with("PLACEMENT", "interleave").run(|| allocates_across(&nodes));
    in_child(|| numaheap::with_interleave(|| allocates_across(&nodes)));
}

#[test]
fn a_node_without_cpus_is_the_last_resort() {
    let Some(tier) = node_with("has_memory", "has_cpu") else { return };
    let Some(nodes) = full_nodes(2).filter(|nodes| neighbours(nodes[0])[0] == tier) else {
        return skip("it needs two nodes with CPUs, and one without that is nearer");
    };
    in_child(|| {
        move_to(nodes[0]);
        let [first, second] = [nodes[0], nodes[1]].map(|node| memory(node, "MemFree"));
        let mut held = blocks(first + second / 4, CHUNK);
        check!(Census::of(&held).percent_on(tier), < 2);
        held.extend(blocks(second / 4 * 3, CHUNK));
        check!(Census::of(&held).bytes_on(tier), > 32 * MIB);
    });
}

#[test]
fn listing_only_a_node_without_memory_gets_one_line() {
    let Some(node) = node_with("has_cpu", "has_memory") else { return };
    Child::new().with("PLACEMENT", node.to_string()).run_and_read(exercise, |said| {
        assert!(said.contains("memory") && said.lines().count() == 1, "{said}");
    });
}

#[cfg(feature = "allocator-api2")]
#[test]
fn on_node_refuses_a_node_without_memory() {
    let Some(node) = node_with("has_cpu", "has_memory") else { return };
    assert!(numaheap::OnNode::new(node).is_err());
}
