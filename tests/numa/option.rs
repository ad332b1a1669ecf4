//! `NUMAHEAP_PLACEMENT`.

use crate::machine::*;
use crate::support::*;

#[test]
fn interleave_spreads_over_all_nodes_with_cpus() {
    let Some(nodes) = full_nodes(2) else { return };
    Child::new().with("PLACEMENT", "Interleave").run(|| {
        move_to(nodes[0]);
        allocates_across(&nodes);
    });
}

#[test]
fn one_listed_node_serves_every_thread() {
    let Some([here, there]) = two_nodes() else { return };
    Child::new().with("PLACEMENT", there.to_string()).run(|| {
        move_to(here);
        allocates_on(there);
        move_to(there);
        let unwritten = [100 * KIB, CHUNK, 40 * MIB].map(Block::new);
        Census::of(&worker_on(here).run(|| unwritten.map(Block::fill))).assert_on(there, "all");
    });
}

#[test]
fn of_several_listed_nodes_a_thread_gets_the_nearest() {
    let Some(nodes) = full_nodes(3) else { return };
    let listed = [nodes[1], nodes[2]];
    Child::new().with("PLACEMENT", format!("{}, {}", listed[0], listed[1])).run(|| {
        for &node in &nodes {
            let nearest =
                [node].into_iter().chain(neighbours(node)).find(|it| listed.contains(it)).unwrap();
            worker_on(node).run(move || allocates_on(nearest));
        }
    });
}

#[test]
fn a_node_that_does_not_exist_gets_a_line_that_lists_those_that_do() {
    let Some([_, node]) = two_nodes() else { return };
    let online = std::fs::read_to_string("/sys/devices/system/node/online").unwrap();
    let stays_local = || {
        move_to(node);
        allocates_on(node);
    };
    Child::new().with("PLACEMENT", "0,777").run_and_read(stays_local, |said| {
        assert!(
            said.contains("777") && said.ends_with(&online) && said.lines().count() == 1,
            "{said}"
        );
    });
}
