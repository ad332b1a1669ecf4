//! Portable code that uses the heap as any program would, and can be loaded as a plug-in.

use numaheap::{Config, NumaHeap, OnNode};
use std::collections::BTreeMap;
use std::thread;

#[global_allocator]
static HEAP: NumaHeap = NumaHeap::with_config(Config::new().limit(1 << 30));

const MIB: usize = 1 << 20;

/// Builds small blocks and `mebibytes` of large ones, which die on another thread, and aborts
/// unless they hold what they should.
#[unsafe(no_mangle)]
pub extern "C" fn work(mebibytes: usize) {
    let names: BTreeMap<_, _> = (0..2000).map(|number| (number, number.to_string())).collect();
    let mut grown = vec![7_u8];
    while grown.len() < MIB {
        grown.extend_from_within(..);
    }
    let copies = vec![grown; mebibytes];
    let check = move || {
        assert!(names.iter().all(|(number, name)| name.parse() == Ok(*number)));
        assert!(copies.iter().all(|copy| *copy == vec![7; MIB]));
    };
    thread::spawn(check).join().unwrap();
}

/// Allocates and frees on the calling thread alone. Unlike [`work`] it registers none of the
/// standard library's thread-local destructors, which would keep the library loaded by themselves.
#[unsafe(no_mangle)]
pub extern "C" fn work_alone(mebibytes: usize) {
    let blocks: Vec<_> = (0..mebibytes).flat_map(|_| [vec![1_u8; 100], vec![1; MIB]]).collect();
    assert!(std::hint::black_box(blocks).iter().all(|block| block.last() == Some(&1)));
}

/// The heap's `resident` figure.
#[unsafe(no_mangle)]
pub extern "C" fn resident() -> usize {
    numaheap::stats().resident
}

/// Calls the rest of the public interface.
pub fn use_the_interface() {
    numaheap::reserve(8 * MIB).unwrap();
    let local = Box::new([1_u8; 100]);
    let node = numaheap::node_of(&raw const *local).unwrap_or(0);
    let mut placed = allocator_api2::vec::Vec::new_in(OnNode::new(node).unwrap());
    placed.extend(0..100_000_u64);
    assert_eq!(placed.iter().sum::<u64>(), 4_999_950_000);
    assert!(Vec::<u8>::new().try_reserve(isize::MAX as usize).is_err());
    numaheap::trim();
    println!("{}", numaheap::stats());
}
