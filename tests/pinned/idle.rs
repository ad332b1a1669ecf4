//! What an idle pool gives back by itself.

use crate::device::Driver;
use crate::support::*;
use numaheap::pinned::PinnedPool;
use std::time::Duration;

const BRIEF: Duration = Duration::from_millis(60);

#[test]
fn free_memory_decays_from_the_free_space_and_the_caches_and_no_buffer_does() {
    let Some(_turn) = may_lock(8 * MIB) else { return };
    let pool = PinnedPool::builder().decay(BRIEF).build().unwrap();
    // The second round finds the pool's thread gone, or going.
    for _ in 0..2 {
        let mut held = pool.alloc(2 * MIB).unwrap();
        held.fill(3);
        drop([KIB, 4 * MIB].map(|len| pool.alloc(len).unwrap()));
        eventually(|| locked() == 2 * MIB);
        assert!(*held == *vec![3; 2 * MIB]);
        drop(held);
        eventually(|| locked() == 0);
    }
}

#[test]
fn a_reserve_and_the_initial_size_do_not_decay() {
    let Some(_turn) = may_lock(8 * MIB) else { return };
    for is_initial in [false, true] {
        let builder =
            PinnedPool::builder().decay(BRIEF).initial_size(2 * MIB * usize::from(is_initial));
        let pool = builder.build().unwrap();
        match is_initial {
            true => drop(pool.alloc(KIB)),
            false => pool.reserve(2 * MIB).unwrap(),
        }
        drop(pool.alloc(6 * MIB).unwrap());
        eventually(|| locked() < 8 * MIB && locked() == pool.stats().pinned);
        assert_eq!(locked(), 2 * MIB);
    }
}

#[test]
fn a_back_ends_pool_decays_only_if_asked_and_by_whole_regions() {
    let (asked, unasked) = (Driver::with_fence(), Driver::with_fence());
    let pools = [unasked.builder(), asked.builder().decay(BRIEF)].map(|it| it.build().unwrap());
    let _held = pools.each_ref().map(|pool| (pool.alloc(KIB), pool.alloc(4 * MIB).map(drop)));
    eventually(|| asked.pinned() == 2 * MIB);
    assert_eq!(unasked.pinned(), 6 * MIB);
    asked.assert_sound();
}
