//! Releasing buffers behind a stream.

use crate::device::{Call, Control, Driver, Memory};
use crate::support::*;
use numaheap::pinned::{Error, ErrorKind, PinnedBuf, PinnedStream};
use std::thread;
use std::time::Duration;

/// Fills `buffer`, queues a copy of it by hand, and releases it.
fn send(
    (control, stream): (&Control, &PinnedStream),
    mut buffer: PinnedBuf,
    tag: u8,
    to: &Memory,
) -> Result<(), Error> {
    buffer.fill(tag);
    // SAFETY: the buffer is released behind the copy.
    unsafe { control.upload(&buffer, to) };
    stream.release(buffer)
}

#[test]
fn a_buffer_is_reused_only_after_its_work_and_then_by_anyone() {
    for (len, is_owned) in [(page_size(), true), (page_size(), false), (MIB, true)] {
        let driver = Driver::new();
        let (pool, control, memory) = (driver.pool(len), driver.stream(0), driver.memory(len));
        let stream = pool.stream(control.handle(is_owned)).unwrap();
        control.stall(true);
        send((&control, &stream), pool.alloc(len).unwrap(), 1, &memory).unwrap();
        // Not even on the thread and the stream that released it.
        assert_fails(pool.alloc(len), ErrorKind::Exhausted, &["behind streams"]);
        pool.trim();
        assert_eq!((pool.stats().pending, driver.count(Call::Wait)), (len, 0));
        thread::scope(|scope| {
            scope.spawn(|| {
                let (other, buffer) = (driver.stream(1), pool.alloc_timeout(len, FOREVER).unwrap());
                send((&other, &other.join(&pool)), buffer, 2, &driver.memory(len)).unwrap();
            });
            eventually(|| pool.stats().waits == 1);
            control.stall(false);
        });
        assert!(memory.contents() == vec![1; len]);
        driver.assert_sound();
    }
}

#[test]
fn a_stalled_stream_holds_back_only_its_own_buffers() {
    let driver = Driver::new();
    let (pool, memory) = (driver.pool(2 * MIB), driver.memory(MIB));
    let [slow, quick] = [driver.stream(0), driver.stream(0)];
    slow.stall(true);
    send((&slow, &slow.join(&pool)), pool.alloc(MIB).unwrap(), 1, &memory).unwrap();
    let stream = quick.join(&pool);
    for _ in 0..10 {
        send((&quick, &stream), pool.alloc_timeout(MIB, FOREVER).unwrap(), 2, &memory).unwrap();
    }
    driver.synchronize();
    slow.stall(false);
    driver.synchronize();
    assert!(memory.contents() == vec![1; MIB]);
}

#[test]
fn one_event_covers_a_batch() {
    let driver = Driver::new();
    let pool = driver.pool(8 * MIB);
    let stream = driver.stream(0).join(&pool);
    for _ in 0..25_600 {
        stream.release(pool.alloc(KIB).unwrap()).unwrap();
    }
    assert_eq!(driver.count(Call::Record), 100);
    assert!(driver.count(Call::Query) <= 100);
    assert_eq!(pool.stats().misses, 1);
}

#[test]
fn thirty_two_streams_on_two_devices_deliver_every_buffer() {
    let driver = Driver::new();
    let pool = driver.pool(256 * KIB);
    thread::scope(|scope| {
        for index in 0..32 {
            let (driver, pool) = (&driver, &pool);
            scope.spawn(move || {
                let control = driver.stream(index % 2);
                let stream = pool.stream(control.handle(index % 4 < 3)).unwrap();
                let targets = Vec::from_iter((0..200).map(|_| driver.memory(KIB)));
                for (tag, target) in (index as u8..).zip(&targets) {
                    let buffer = pool.alloc_timeout(KIB, FOREVER).unwrap();
                    send((&control, &stream), buffer, tag, target).unwrap();
                }
                stream.read::<[u8; KIB]>(&targets[199].all()).unwrap();
                for (tag, target) in (index as u8..).zip(&targets) {
                    assert!(target.contents() == [tag; KIB]);
                }
            });
        }
    });
    pool.trim();
    assert_eq!((driver.pinned(), pool.stats().streams), (0, 0));
    assert_eq!(driver.live_streams_and_events(), (0, 0));
    driver.assert_sound();
}

#[test]
fn streams_that_come_and_go_leak_nothing() {
    let driver = Driver::new();
    let (pool, memory) = (driver.pool(8 * MIB), driver.memory(KIB));
    for round in 0..500 {
        let control = driver.stream(0);
        let stream = pool.stream(control.handle(round % 2 == 0)).unwrap();
        control.stall(true);
        send((&control, &stream), pool.alloc(KIB).unwrap(), 1, &memory).unwrap();
        drop(stream);
        // A borrowed handle is let go at once, since its owner may destroy it now.
        assert_eq!(driver.live_streams_and_events(), (usize::from(round % 2 == 0), 1));
        assert_eq!((pool.stats().streams, pool.stats().pending), (1, KIB));
        control.stall(false);
        driver.synchronize();
    }
    pool.trim();
    assert_eq!((driver.live_streams_and_events(), driver.pinned()), ((0, 0), 0));
}

#[test]
fn two_handles_to_one_stream_share_a_record() {
    let driver = Driver::new();
    let (pool, control) = (driver.pool(MIB), driver.stream(0));
    let (first, second) = (control.join(&pool), control.join(&pool));
    assert_eq!(pool.stats().streams, 1);
    drop(first);
    second.release(pool.alloc(KIB).unwrap()).unwrap();
    pool.trim();
    assert_eq!((pool.stats().streams, driver.pinned()), (1, 0));
}

#[test]
fn capture_is_an_error_that_loses_nothing() {
    let driver = Driver::new();
    let (pool, control, memory) = (driver.pool(MIB), driver.stream(0), driver.memory(8));
    let stream = control.join(&pool);
    control.capture(true);
    let buffer = || pool.alloc(8).unwrap();
    for result in [
        stream.release(buffer()),
        stream.write(1_u64, &mut memory.all()),
        stream.read::<u64>(&memory.all()).map(drop),
        stream.upload_pinned::<u8>(buffer(), &mut memory.all()).map(drop),
        stream.download_pinned::<u8>(&memory.all(), buffer()).map(drop),
        stream.upload_through(&[1_u64], &mut memory.all(), buffer()).map(drop),
        stream.download_through(&memory.all(), &mut [1_u64], buffer()).map(drop),
    ] {
        assert_fails(result, ErrorKind::Capturing, &["capture"]);
    }
    drop(stream);
    pool.trim();
    assert_eq!(pool.stats().pending, 256);
    control.capture(false);
    pool.trim();
    assert_eq!((driver.pinned(), pool.stats().streams), (0, 0));
    driver.assert_sound();
}

#[test]
fn a_buffer_goes_back_to_its_own_pool_through_any_stream() {
    let driver = Driver::new();
    let (home, other, control) = (driver.pool(MIB), driver.pool(MIB), driver.stream(0));
    let stream = control.join(&other);
    control.stall(true);
    send((&control, &stream), home.alloc(MIB).unwrap(), 1, &driver.memory(MIB)).unwrap();
    assert_eq!((home.stats().pending, other.stats().pending), (MIB, 0));
    control.stall(false);
    let buffer = home.alloc_timeout(MIB, FOREVER).unwrap();
    drop(stream.upload_pinned::<u8>(buffer, &mut driver.memory(MIB).all()).unwrap());
    assert!(!driver.will_touch(&home.alloc_timeout(MIB, FOREVER).unwrap()));
}

#[test]
fn a_pool_that_is_dropped_under_copies_neither_waits_nor_leaks() {
    let driver = Driver::new();
    let (pool, control, memory) = (driver.pool(8 * MIB), driver.stream(0), driver.memory(KIB));
    let stream = control.join(&pool);
    control.stall(true);
    let transfer = stream.download_pinned::<u8>(&memory.all(), pool.alloc(KIB).unwrap()).unwrap();
    send((&control, &stream), pool.alloc(KIB).unwrap(), 5, &memory).unwrap();
    drop((pool, stream, transfer));
    assert!(driver.pinned() > 0);
    control.stall(false);
    eventually(|| driver.pinned() == 0 && driver.live_streams_and_events() == (0, 0));
    assert_eq!(memory.contents(), [5; KIB]);
    driver.assert_sound();
}

#[test]
fn buffers_that_are_dropped_under_copies_on_many_threads_arrive_whole() {
    let driver = Driver::with_fence();
    let pool = driver.builder().max_size(3 * MIB).decay(Duration::ZERO).build().unwrap();
    thread::scope(|scope| {
        for seed in 0..8 {
            let (driver, pool, mut random) = (&driver, &pool, fastrand::Rng::with_seed(seed));
            scope.spawn(move || {
                let control = driver.stream(0);
                let stream = control.join(pool);
                let send = |tag| {
                    let len = 1 + (random.usize(..300 * KIB) >> random.u32(0..10));
                    let (mut buffer, to) =
                        (pool.alloc_timeout(len, FOREVER).unwrap(), driver.memory(len));
                    buffer.fill(tag);
                    // SAFETY: this pool holds a buffer back, whether it is released or dropped.
                    unsafe { control.upload(&buffer, &to) };
                    match random.u32(..50) {
                        0 => {
                            drop(buffer);
                            pool.trim();
                        }
                        1..15 => stream.release(buffer).unwrap(),
                        _ => drop(buffer),
                    }
                    (tag, to)
                };
                let sent = Vec::from_iter((0..150).map(send));
                driver.synchronize();
                assert!(
                    sent.iter().all(|(tag, to)| to.contents() == vec![*tag; to.contents().len()])
                );
            });
        }
    });
    drop(pool);
    assert_eq!(driver.pinned(), 0);
    driver.assert_sound();
}
