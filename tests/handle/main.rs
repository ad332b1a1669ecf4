//! The heap in a program whose global allocator is another: options from code, and `OnNode`.

#![cfg(all(target_os = "linux", target_pointer_width = "64"))]

#[cfg(feature = "allocator-api2")]
#[allow(dead_code)]
#[path = "../numa/machine.rs"]
mod machine;
#[cfg(feature = "allocator-api2")]
#[path = "../numa/on_node.rs"]
mod on_node;
#[path = "../heap/support/mod.rs"]
mod support;

use numaheap::{Config, Helper, NumaHeap};
use support::*;

static HEAP: NumaHeap =
    NumaHeap::with_config(Config::new().limit(256 * MIB).reserve(16 * MIB).helper(Helper::Off));

#[test]
fn options_in_code_apply() {
    in_child(|| {
        check!(kernel::resident(), < 4 * MIB);
        let _first = Block::new(1);
        check!(kernel::resident(), >= 16 * MIB);
        check!(fill_until_refused(CHUNK, 256 * MIB).len(), >= 30);
        assert_eq!(kernel::threads().len(), 2, "the harness has two");
    });
}

#[test]
fn a_variable_wins_over_the_code() {
    Child::new()
        .with("LIMIT", "64M")
        .run(|| check!(fill_until_refused(CHUNK, 64 * MIB).len(), >= 7));
    Child::new().with("LIMIT", "none").run(|| assert!(Block::try_new(GIB).is_some()));
}

#[test]
fn a_bad_variable_leaves_the_code_in_force() {
    Child::new().with("LIMIT", "lots").run_and_read(
        || assert!(Block::try_new(GIB).is_none()),
        |said| assert!(said.contains("NUMAHEAP_LIMIT"), "{said}"),
    );
}

#[test]
fn the_functions_work_before_any_allocation() {
    in_child(|| assert_eq!(numaheap::stats().live, 0));
    in_child(numaheap::trim);
    in_child(|| {
        numaheap::reserve(32 * MIB).unwrap();
        check!(kernel::resident(), >= 32 * MIB);
    });
}

#[test]
fn reading_the_figures_first_does_not_lose_the_options() {
    in_child(|| {
        assert_eq!(numaheap::stats().live, 0);
        numaheap::trim();
        assert!(Block::try_new(GIB).is_none());
    });
}
