//! Seeded fuzzing of the parsers that we wrote.

#![cfg(target_os = "linux")]

use std::collections::BTreeSet;

use numaheap::internal::sys::ids::NodeSet;

#[test]
fn a_list_of_nodes_reads_back_as_it_was_printed() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..1000 {
        let ids: BTreeSet<u32> = (0..rng.u32(1..40)).map(|_| rng.u32(..64)).collect();
        let mut set = NodeSet::EMPTY;
        assert!(ids.iter().all(|&id| set.insert(id)));
        assert_eq!(NodeSet::parse(&set.to_string()).unwrap().iter().collect::<BTreeSet<_>>(), ids);
    }
}
