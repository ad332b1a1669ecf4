//! Staged and direct copies.

use crate::device::{Call, Driver};
use crate::support::*;
use numaheap::pinned::{Error, ErrorKind, PinnedPool};
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::SeqCst;
use std::{mem, thread};

#[test]
fn every_size_arrives_though_the_source_is_changed_at_once() {
    let driver = Driver::new();
    let pool = driver.pool(256 * MIB);
    let stream = driver.stream(0).join(&pool);
    for len in [0, 1, 255, 4097, 256 * KIB, 256 * KIB + 1, 2 * MIB, 5 * MIB + 3, 45 * MIB + 1] {
        let (expected, memory) = (pattern(len as u64, len), driver.memory(len));
        let mut host = expected.clone();
        stream.upload(&host, &mut memory.all()).unwrap();
        host.fill(0);
        stream.download(&memory.all(), &mut host).unwrap();
        assert!(host == expected && (len == 0 || memory.contents() == expected), "{len}");
    }
    driver.assert_sound();
}

#[test]
fn the_bounce_buffer_is_lazy_and_sized_by_the_copy() {
    let driver = Driver::new();
    let (pool, control) = (driver.pool(256 * MIB), driver.stream(0));
    let stream = control.join(&pool);
    stream.upload::<u8>(&[], &mut driver.memory(0).all()).unwrap();
    assert_eq!(driver.pinned(), 0);
    control.stall(true);
    stream.upload(&[0_u8; KIB], &mut driver.memory(KIB).all()).unwrap();
    stream.upload(&vec![0_u8; MIB], &mut driver.memory(MIB).all()).unwrap();
    assert_eq!(pool.stats().pending, MIB + KIB);
    control.stall(false);
    stream.upload(&vec![0_u8; 64 * MIB], &mut driver.memory(64 * MIB).all()).unwrap();
    assert!(driver.most_pinned() <= 22 * MIB && driver.count(Call::Upload) >= 32);
    // A per-thread stream would be another stream on a copying thread.
    let calls = [Call::Pin, Call::Check, Call::Record, Call::Upload, Call::Query, Call::Wait];
    assert_eq!(driver.calls_on_this_thread(), calls.map(|it| driver.count(it)).iter().sum());
}

#[test]
fn the_cpu_works_ahead_of_the_device() {
    let driver = Driver::new();
    let (pool, control, memory) =
        (driver.pool(64 * MIB), driver.stream(0), driver.memory(32 * MIB));
    let stream = control.join(&pool);
    control.stall(true);
    thread::scope(|scope| {
        scope.spawn(|| stream.upload(&vec![1_u8; 32 * MIB], &mut memory.all()).unwrap());
        eventually(|| driver.count(Call::Wait) == 1);
        let queued = driver.count(Call::Upload);
        control.stall(false);
        assert!(queued >= 2, "{queued}");
    });
}

#[test]
fn the_callers_bounce_buffer_may_have_any_size() {
    let driver = Driver::new();
    let pool = driver.pool(32 * MIB);
    let stream = driver.stream(0).join(&pool);
    let mut random = fastrand::Rng::with_seed(5);
    let mut cases =
        vec![(1, 50), (2, 50), (3, 4), (100, 99), (MIB, 9 * MIB), (3 * MIB, 3 * MIB + 1)];
    for _ in 0..20 {
        let len = random.usize(1..8 * MIB);
        cases.push((1 + len / random.usize(1..30), len));
    }
    for (bounce_len, len) in cases {
        let (expected, memory) = (pattern(len as u64, len), driver.memory(len));
        let bounce = pool.alloc(bounce_len).unwrap();
        let (address, before) = (bounce.as_ptr(), pool.stats());
        let bounce = stream.upload_through(&expected, &mut memory.all(), bounce).unwrap();
        let mut back = vec![0_u8; len];
        let bounce = stream.download_through(&memory.all(), &mut back, bounce.wait().unwrap());
        assert!(back == expected, "{len} through {bounce_len}");
        assert_eq!(bounce.unwrap().as_ptr(), address);
        assert_eq!((pool.stats().hits, pool.stats().misses), (before.hits, before.misses));
    }
    driver.assert_sound();
}

#[test]
fn copies_share_a_pool_that_is_smaller_than_any_of_them() {
    let driver = Driver::new();
    let pool = driver.pool(100 * KIB);
    thread::scope(|scope| {
        for seed in 0..4 {
            let (driver, pool) = (&driver, &pool);
            scope.spawn(move || {
                let (stream, memory) = (driver.stream(0).join(pool), driver.memory(MIB));
                let (expected, mut back) = (pattern(seed, MIB), vec![0_u8; MIB]);
                for _ in 0..5 {
                    stream.upload(&expected, &mut memory.all()).unwrap();
                    stream.download(&memory.all(), &mut back).unwrap();
                    assert!(back == expected);
                }
            });
        }
    });
    driver.assert_sound();
}

#[test]
fn brief_copies_never_find_the_pool_exhausted_by_each_other() {
    let driver = Driver::new();
    let pool = driver.pool(page_size());
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                let (stream, memory) = (driver.stream(0).join(&pool), driver.memory(page_size()));
                let mut back = vec![0_u8; page_size()];
                (0..200).for_each(|_| stream.download(&memory.all(), &mut back).unwrap());
            });
        }
    });
    driver.assert_sound();
}

#[test]
fn copies_do_not_wait_for_each_other_when_the_program_holds_the_pool() {
    let driver = Driver::new();
    let pool = driver.pool(page_size());
    let _all = pool.alloc(page_size()).unwrap();
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                let (stream, memory) = (driver.stream(0).join(&pool), driver.memory(4));
                assert_fails(stream.write(1_u32, &mut memory.all()), ErrorKind::Exhausted, &[]);
            });
        }
    });
    assert_eq!(pool.stats().waits, 8);
}

#[test]
fn a_copy_makes_do_with_one_page_and_fails_without_any() {
    let driver = Driver::new();
    let (pool, memory) = (driver.pool(page_size()), driver.memory(200 * KIB));
    let (stream, source) = (driver.stream(0).join(&pool), pattern(1, 200 * KIB));
    stream.upload(&source, &mut memory.all()).unwrap();
    let _all = pool.alloc_timeout(page_size(), FOREVER).unwrap();
    assert!(memory.contents() == source);
    assert_fails(stream.upload(&source, &mut memory.all()), ErrorKind::Exhausted, &["max_size"]);
}

#[test]
fn a_value_set_twice_is_delivered_twice_in_order() {
    let driver = Driver::new();
    let (pool, control, memory) = (driver.pool(MIB), driver.stream(0), driver.memory(4));
    let stream = control.join(&pool);
    control.stall(true);
    let seen = [1_u32, 2, 3].map(|value| {
        stream.write(value, &mut memory.all()).unwrap();
        stream.download_pinned::<u32>(&memory.all(), pool.alloc(4).unwrap()).unwrap()
    });
    assert!(!seen[0].is_done().unwrap());
    control.stall(false);
    assert_eq!(stream.read::<u32>(&memory.all()).unwrap(), 3);
    assert!(seen[2].is_done().unwrap());
    let awaited_elsewhere = || seen.map(|it| *bytemuck::from_bytes::<u32>(&it.wait().unwrap()));
    assert_eq!(thread::spawn(awaited_elsewhere).join().unwrap(), [1, 2, 3]);
}

#[test]
fn one_value_costs_one_copy_and_at_most_one_event() {
    let driver = Driver::new();
    let (pool, memory) = (driver.pool(MIB), driver.memory(8));
    let stream = driver.stream(0).join(&pool);
    stream.write(0.5_f64, &mut memory.all()).unwrap();
    assert_eq!([Call::Upload, Call::Record, Call::Wait].map(|it| driver.count(it)), [1, 0, 0]);
    assert_eq!(stream.read::<f64>(&memory.all()).unwrap(), 0.5);
    assert_eq!([Call::Download, Call::Record, Call::Pin].map(|it| driver.count(it)), [1; 3]);
}

#[test]
fn a_pinned_buffer_is_copied_directly_and_owned_until_done() {
    let driver = Driver::new();
    let (pool, control, memory) = (driver.pool(8 * MIB), driver.stream(0), driver.memory(8 * MIB));
    let stream = control.join(&pool);
    let mut buffer = pool.alloc(8 * MIB).unwrap();
    buffer.fill(3);
    control.stall(true);
    drop(stream.upload_pinned::<u8>(buffer, &mut memory.all()).unwrap());
    assert_fails(pool.alloc(1), ErrorKind::Exhausted, &[]);
    control.stall(false);
    pool.alloc_timeout(8 * MIB, FOREVER).unwrap().fill(4);
    assert!(memory.contents() == vec![3; 8 * MIB]);
    assert_eq!(driver.count(Call::Upload), 1);
}

#[test]
fn forgetting_a_transfer_or_a_stream_frees_nothing() {
    let driver = Driver::new();
    let (pool, control, memory) = (driver.pool(2 * MIB), driver.stream(0), driver.memory(MIB));
    let stream = control.join(&pool);
    control.stall(true);
    mem::forget(stream.download_pinned::<u8>(&memory.all(), pool.alloc(MIB).unwrap()));
    stream.upload(&vec![6_u8; MIB], &mut memory.all()).unwrap();
    mem::forget(stream);
    assert_fails(pool.alloc(1), ErrorKind::Exhausted, &[]);
    pool.trim();
    drop(pool);
    control.stall(false);
    driver.synchronize();
    assert!(memory.contents() == vec![6; MIB]);
    driver.assert_sound();
}

#[test]
fn lengths_must_agree() {
    let driver = Driver::new();
    let (pool, memory) = (driver.pool(MIB), driver.memory(16));
    let (stream, buffer) = (driver.stream(0).join(&pool), |len| pool.alloc(len).unwrap());
    for result in [
        stream.upload(&[0_u32; 5], &mut memory.all()),
        stream.download(&memory.all(), &mut [0_u32; 3]),
        stream.write(0_u32, &mut memory.all()),
        stream.read::<u32>(&memory.all()).map(drop),
        stream.upload_pinned::<u8>(buffer(17), &mut memory.all()).map(drop),
        stream.download_pinned::<u8>(&memory.all(), buffer(15)).map(drop),
    ] {
        assert_fails(result, ErrorKind::InvalidInput, &["16 bytes on the device"]);
    }
    let through_nothing = stream.upload_through(&[0_u8; 16], &mut memory.all(), buffer(0));
    assert_fails(through_nothing, ErrorKind::InvalidInput, &["empty"]);
    assert_eq!(driver.count(Call::Upload) + driver.count(Call::Download), 0);
}

#[test]
fn one_pool_serves_and_counts_two_devices() {
    let driver = Driver::new();
    let pool = driver.builder().node(0).max_size(4 * MIB).build().unwrap();
    for (device, len) in [(1, 4 * MIB), (0, 100)] {
        let (stream, memory) = (driver.stream(device).join(&pool), driver.memory(len));
        let mut host = pattern(1, len);
        stream.upload(&host, &mut memory.all()).unwrap();
        let buffer = pool.alloc_timeout(len, FOREVER).unwrap();
        let buffer = stream.download_pinned::<u8>(&memory.all(), buffer).unwrap().wait().unwrap();
        assert!(*buffer == *host);
        drop(buffer);
        stream.download(&memory.all(), &mut host).unwrap();
    }
    let traffic = pool.stats().traffic.into_iter().map(|it| {
        (it.node, it.device, it.uploads, it.uploaded_bytes, it.downloads, it.downloaded_bytes)
    });
    assert_eq!(Vec::from_iter(traffic), [(0, 0, 1, 100, 2, 200), (0, 1, 1, 4 << 20, 2, 8 << 20)]);
    assert_eq!(driver.count(Call::Pin), 1);
}

/// Takes every path, and checks after each that no free memory is still in a copy's hands.
fn every_path(driver: &Driver, pool: &PinnedPool, is_owned: bool, heal: impl Fn()) -> usize {
    const LEN: usize = 600 * KIB;
    let (stream, memory) =
        (pool.stream(driver.stream(0).handle(is_owned)).unwrap(), driver.memory(LEN));
    let (source, small) = (vec![1_u8; LEN], || pool.alloc(300 * KIB));
    let paths: [&dyn Fn() -> Result<(), Error>; 7] = [
        &|| stream.upload(&source, &mut memory.all()),
        &|| stream.download(&memory.all(), &mut source.clone()),
        &|| stream.upload_through(&source, &mut memory.all(), small()?).map(drop),
        &|| stream.download_through(&memory.all(), &mut source.clone(), small()?).map(drop),
        &|| stream.upload_pinned::<u8>(pool.alloc(LEN)?, &mut memory.all())?.wait().map(drop),
        &|| stream.download_pinned::<u8>(&memory.all(), pool.alloc(LEN)?).map(drop),
        &|| stream.release(pool.alloc(KIB)?),
    ];
    let mut failures = 0;
    for path in paths {
        failures += usize::from(path().is_err());
        for buffer in [small(), pool.alloc(LEN)].into_iter().flatten() {
            assert!(!driver.will_touch(&buffer));
        }
    }
    heal();
    failures
}

#[test]
fn any_call_may_fail_once_or_for_a_while_and_nothing_is_lost() {
    let plain = [(true, 1), (false, 1), (true, 1000), (false, 1000)]
        .map(|it| (Driver::new as fn() -> Driver, it));
    let fenced = [(true, 1), (true, 1000)].map(|it| (Driver::with_fence as fn() -> Driver, it));
    for (new_driver, (is_owned, duration)) in plain.into_iter().chain(fenced) {
        let mut failures = 0;
        for first in 0..90 {
            let driver = new_driver();
            let (pool, mut calls) = (driver.pool(8 * MIB), 0..);
            driver.fail(move |_| (first..first + duration).contains(&calls.next().unwrap()));
            failures += every_path(&driver, &pool, is_owned, || driver.heal());
            driver.synchronize();
            pool.trim();
            assert_eq!((driver.pinned(), pool.stats().streams), (0, 0), "call {first}");
            assert_eq!(driver.live_streams_and_events(), (0, 0));
            driver.assert_sound();
        }
        assert!(failures >= 30, "{failures}");
    }
}

#[test]
fn a_panic_in_the_device_frees_nothing_that_a_copy_is_using() {
    let driver = Driver::new();
    let (pool, control, memory) = (driver.pool(MIB), driver.stream(0), driver.memory(MIB));
    let handle = control.handle(true);
    let panics = handle.panics.clone();
    let stream = pool.stream(handle).unwrap();
    let buffer = pool.alloc(MIB).unwrap();
    control.stall(true);
    panics.store(true, SeqCst);
    let copy = || stream.upload_pinned::<u8>(buffer, &mut memory.all());
    assert!(panic::catch_unwind(AssertUnwindSafe(copy)).is_err());
    panics.store(false, SeqCst);
    assert_fails(pool.alloc(1), ErrorKind::Exhausted, &[]);
    control.stall(false);
    pool.alloc_timeout(MIB, FOREVER).unwrap();
}
