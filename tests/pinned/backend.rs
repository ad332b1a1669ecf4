//! When the pool calls its back end, and what it does when that fails.

use crate::device::{Call, Driver};
use crate::support::*;
use numaheap::pinned::{Backend, Error, ErrorKind, PinnedPool, PoolBuilder};
use std::ptr::NonNull;
use std::thread;

#[test]
fn a_region_is_prefaulted_before_it_is_pinned() {
    struct Inspector;
    // SAFETY: it only looks.
    unsafe impl Backend for Inspector {
        unsafe fn pin(&self, region: NonNull<[u8]>) -> Result<(), Error> {
            let mut pages = vec![0; region.len() / page_size()];
            // SAFETY: the kernel writes one byte for each page.
            unsafe { libc::mincore(region.as_ptr().cast(), region.len(), pages.as_mut_ptr()) };
            assert!(pages.iter().all(|page| page & 1 == 1));
            Ok(())
        }

        unsafe fn unpin(&self, _: NonNull<[u8]>) -> Result<(), Error> {
            Ok(())
        }
    }
    let pool = PinnedPool::builder().backend(Inspector).build().unwrap();
    for len in [1, 3 * MIB + 1, 70 * MIB] {
        pool.alloc(len).unwrap();
    }
}

#[test]
fn a_trim_leaves_a_region_in_use_whole_and_resident() {
    let driver = Driver::new();
    let pool = driver.builder().initial_size(8 * MIB).build().unwrap();
    let mut free = pool.alloc(4 * MIB).unwrap();
    let _held = pool.alloc(KIB).unwrap();
    free.fill(9);
    drop(free);
    pool.trim();
    assert_eq!(driver.pinned(), 8 * MIB);
    // Had these pages been purged, a device would go on using the old ones.
    assert!(*pool.alloc(4 * MIB).unwrap() == *vec![9; 4 * MIB]);
}

#[test]
fn a_small_buffer_keeps_out_of_a_large_buffers_region() {
    let driver = Driver::new();
    let pool = driver.pool(32 * MIB);
    drop(pool.alloc(20 * MIB));
    let _small = pool.alloc(KIB).unwrap();
    drop(pool.alloc(30 * MIB).unwrap());
    assert_eq!(driver.most_pinned(), 32 * MIB);
    driver.assert_sound();
}

#[test]
fn the_maximum_holds_while_threads_trade_regions() {
    let driver = Driver::new();
    let pool = driver.builder().max_size(12 * MIB).marks(MIB, 2 * MIB).build().unwrap();
    thread::scope(|scope| {
        for seed in 0..4 {
            let (pool, mut random) = (&pool, fastrand::Rng::with_seed(seed));
            scope.spawn(move || {
                for _ in 0..100 {
                    let len = random.usize(..12 * MIB) >> random.u32(0..8);
                    let _buffer = pool.alloc_timeout(len, FOREVER).unwrap();
                    thread::yield_now();
                }
            });
        }
    });
    assert!(driver.most_pinned() <= 12 * MIB && driver.count(Call::Unpin) > 0);
    drop(pool);
    assert_eq!(driver.pinned(), 0);
    driver.assert_sound();
}

#[test]
fn a_failure_to_pin_or_unpin_loses_nothing() {
    let driver = Driver::new();
    let pool = driver.pool(4 * MIB);
    driver.fail(|call| call == Call::Pin);
    assert_fails(pool.alloc(KIB), ErrorKind::Device, &["Pin"]);
    driver.fail(|call| call == Call::Unpin);
    drop(pool.alloc(2 * MIB).unwrap());
    pool.trim();
    assert_fails(pool.alloc(4 * MIB), ErrorKind::Device, &["Unpin"]);
    pool.alloc(2 * MIB).unwrap().fill(1);
    assert_eq!((pool.stats().pinned, pool.stats().misses), (2 * MIB, 1));
    driver.heal();
    pool.alloc(4 * MIB).unwrap();
    driver.assert_sound();
}

#[test]
fn an_unpin_that_waits_for_the_device_holds_nobody_up() {
    let driver = Driver::new();
    let (pool, control) = (driver.pool(16 * MIB), driver.stream(0));
    let stream = control.join(&pool);
    control.stall(true);
    stream.write(1_u8, &mut driver.memory(1).all()).unwrap();
    drop(pool.alloc(4 * MIB));
    thread::scope(|scope| {
        scope.spawn(|| pool.trim());
        eventually(|| driver.count(Call::Unpin) == 1);
        let served = [KIB, MIB, 6 * MIB].map(|len| pool.alloc(len).is_ok());
        control.stall(false);
        assert_eq!(served, [true; 3]);
    });
    driver.assert_sound();
}

#[test]
fn dropping_a_buffer_never_calls_the_device_even_after_the_pool() {
    let driver = Driver::new();
    let pool = driver.pool(16 * MIB);
    let first = [KIB, 4 * MIB].map(|len| pool.alloc(len).unwrap());
    let last = [KIB, 4 * MIB].map(|len| pool.alloc(len).unwrap());
    let calls = driver.calls_on_this_thread();
    drop(first);
    assert_eq!(driver.calls_on_this_thread(), calls);
    drop(pool);
    let calls = driver.calls_on_this_thread();
    drop(last);
    eventually(|| driver.pinned() == 0);
    assert_eq!(driver.calls_on_this_thread(), calls);
    driver.assert_sound();
}

#[test]
fn a_failed_fence_frees_nothing_and_loses_nothing() {
    let driver = Driver::with_fence();
    let pool = driver.pool(MIB);
    drop(pool.alloc(MIB));
    driver.fail(|call| call == Call::Fence);
    assert_fails(pool.alloc(MIB), ErrorKind::Exhausted, &["1048576 bytes (1.0 MiB) waiting"]);
    driver.heal();
    pool.alloc(MIB).unwrap();
}

#[test]
fn one_fence_serves_many_dropped_buffers() {
    let driver = Driver::with_fence();
    let pool = driver.builder().build().unwrap();
    (0..20 * KIB).for_each(|_| drop(pool.alloc(KIB).unwrap()));
    assert!((1..=20).contains(&driver.count(Call::Fence)));
}

#[test]
fn a_maximum_of_so_many_buffers_holds_that_many() {
    for len in [9_633_792, 1_000_001, 3 * MIB + 1, 768, 12 * KIB] {
        for count in [2, 3, if len < MIB / 2 { 5000 } else { 5 }] {
            let builders: [fn(PoolBuilder, usize) -> PoolBuilder; 3] = [
                |builder, _| builder,
                |builder, len| builder.initial_size(len + len / 2),
                |builder, len| builder.marks(len, len),
            ];
            for builder in builders {
                let driver = Driver::new();
                let pool = builder(driver.builder(), len).max_size(count * len).build().unwrap();
                let held: Result<Vec<_>, _> = (0..count).map(|_| pool.alloc(len)).collect();
                assert!(held.is_ok(), "{count} of {len}: {held:?}");
                assert!(
                    driver.most_pinned() <= count * len.next_multiple_of(256) + count * page_size()
                );
            }
        }
    }
}

#[test]
fn the_figures_of_a_full_pool_add_up() {
    let driver = Driver::new();
    let (pool, control) = (driver.pool(16 * MIB), driver.stream(0));
    let stream = control.join(&pool);
    control.stall(true);
    stream.upload(&vec![0_u8; MIB], &mut driver.memory(MIB).all()).unwrap();
    let _held = pool.alloc(9_633_792).unwrap();
    let message = pool.alloc(9_633_792).unwrap_err().to_string();
    control.stall(false);
    let words = Vec::from_iter(message.split(' '));
    let figures = words.windows(2).filter(|it| it[1].starts_with("bytes"));
    let figures = Vec::from_iter(figures.map(|it| it[0].parse::<usize>().unwrap()));
    assert_eq!(figures[1], figures[2..].iter().sum(), "{message}");
    assert!(figures.len() == 6 && !figures.contains(&0), "{message}");
}
