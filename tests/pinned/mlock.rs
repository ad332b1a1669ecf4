//! The default back end, against the kernel's own account.

use crate::support::*;
use numaheap::pinned::{Error, ErrorKind, PinnedBuf, PinnedPool, PinnedStream, Transfer};
use std::cell::RefCell;
use std::io::{self, Write};
use std::sync::{Barrier, mpsc};
use std::time::Duration;
use std::{fs, thread};

fn pool(max_size: usize) -> PinnedPool {
    PinnedPool::builder().max_size(max_size).decay(Duration::MAX).build().unwrap()
}

fn fill(pool: &PinnedPool, len: usize) -> Vec<PinnedBuf> {
    std::iter::from_fn(|| pool.alloc(len).ok()).collect()
}

const _: fn() = || {
    fn crosses_threads<T: Send + Sync + 'static>() {}
    crosses_threads::<(PinnedPool, PinnedBuf, PinnedStream, Transfer, Error)>();
};

#[test]
fn nothing_is_pinned_until_first_use() {
    let Some(_turn) = may_lock(6 * MIB) else {
        return;
    };
    let pool = PinnedPool::builder().initial_size(6 * MIB).marks(MIB, 2 * MIB).build().unwrap();
    assert!(pool.alloc(0).unwrap().is_empty());
    assert_eq!(locked(), 0);
    let buffer = pool.alloc(1).unwrap();
    assert_eq!([locked(), pool.stats().pinned], [6 * MIB; 2]);
    drop((buffer, pool));
    assert_eq!(locked(), 0);
}

#[test]
fn regions_are_resident_huge_pages() {
    let Some(_turn) = may_lock(6 * MIB) else {
        return;
    };
    let buffer = pool(6 * MIB).alloc(6 * MIB).unwrap();
    let mapping = Smaps::at(buffer.as_ptr()).unwrap();
    assert_eq!(mapping.bytes("Locked:"), 6 * MIB);
    let setting = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled");
    if page_size() != 4096 || setting.map_or(true, |it| it.contains("[never]")) {
        return skipped("the rest needs transparent huge pages of 2 MiB");
    }
    assert!(mapping.has_flag("hg") && buffer.as_ptr().addr().is_multiple_of(2 * MIB));
    assert!(mapping.bytes("AnonHugePages:") > 0);
}

#[test]
fn buffers_are_aligned_and_never_overlap() {
    let Some(_turn) = may_lock(8 * MIB) else {
        return;
    };
    let pool = pool(8 * MIB);
    let (send, receive) = mpsc::sync_channel::<(u8, PinnedBuf)>(4);
    let check = |(tag, buffer): (u8, PinnedBuf)| assert!(*buffer == *vec![tag; buffer.len()]);
    thread::scope(|scope| {
        for seed in 0..4 {
            let (pool, send) = (&pool, send.clone());
            scope.spawn(move || {
                let (mut random, mut held) = (fastrand::Rng::with_seed(seed), Vec::new());
                for _ in 0..3000 {
                    let len = random.usize(..160 * KIB) >> random.u32(0..12);
                    let mut buffer = pool.alloc(len).unwrap();
                    let align = if len >= page_size() { page_size() } else { 256 };
                    assert!(buffer.len() == len && buffer.as_ptr().addr().is_multiple_of(align));
                    let tag = random.u8(..);
                    buffer.fill(tag);
                    held.push((tag, buffer));
                    match random.u32(..200) {
                        0 => pool.trim(),
                        _ if held.len() < 6 => {}
                        1..50 => send.send(held.swap_remove(random.usize(..6))).unwrap(),
                        _ => check(held.swap_remove(random.usize(..6))),
                    }
                    assert!(pool.stats().pinned <= 8 * MIB);
                }
            });
        }
        drop(send);
        receive.into_iter().for_each(check);
    });
    pool.trim();
    assert_eq!([locked(), pool.stats().pinned, pool.stats().in_use], [0; 3]);
}

#[test]
fn what_is_pinned_is_within_six_percent_of_what_is_asked() {
    let Some(_turn) = may_lock(160 * MIB) else {
        return;
    };
    for len in [MIB + 1, 2 * MIB + 1, 3 * MIB, 5_000_000, 16 * MIB + 1, 33 * MIB, 64 * MIB + 1] {
        let pool = pool(160 * MIB);
        let buffers = [(); 2].map(|()| pool.alloc(len).unwrap());
        assert!((2 * len..=2 * len * 106 / 100).contains(&locked()), "{len}: {}", locked());
        drop(buffers);
    }
}

#[test]
fn mixed_tiles_stop_pinning_after_warm_up() {
    let Some(_turn) = may_lock(1100 * MIB) else {
        return;
    };
    let tiles = [4096 * 5120, 5120 * 5120, 4096 * 51200].map(|floats| floats * size_of::<f32>());
    let pool = pool(4096 * MIB - 1);
    drop(tiles.map(|len| pool.alloc(len).unwrap()));
    let warm = locked();
    assert!(warm <= tiles.iter().sum::<usize>() / 100 * 106);
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..200 {
        // One of each, or any number of the two that are nearly equal.
        let mut round = match random.bool() {
            true => tiles.to_vec(),
            false => (0..8).map(|_| tiles[random.usize(..2)]).collect(),
        };
        random.shuffle(&mut round);
        drop(Vec::from_iter(round.into_iter().map(|len| pool.alloc(len).unwrap())));
    }
    assert_eq!((locked(), pool.stats().misses), (warm, 3));
}

#[test]
fn sizes_that_creep_upwards_leave_nothing_behind() {
    let Some(_turn) = may_lock(34 * MIB) else {
        return;
    };
    let pool = pool(1024 * MIB);
    for len in (8 * MIB..16 * MIB).step_by(100_000) {
        drop(pool.alloc(len).unwrap());
        assert!(locked() <= len / 100 * 106);
    }
    assert!(pool.stats().misses <= 33);
}

#[test]
fn free_memory_coalesces() {
    let Some(_turn) = may_lock(4 * MIB) else {
        return;
    };
    let pool = pool(4 * MIB);
    drop(pool.alloc(4 * MIB));
    let mut pieces = fill(&pool, KIB);
    assert_eq!(pieces.len(), 4 * KIB);
    fastrand::Rng::with_seed(1).shuffle(&mut pieces);
    drop(pieces);
    let _whole = pool.alloc(4 * MIB).unwrap();
    assert_eq!(pool.stats().misses, 1);
}

#[test]
fn free_regions_are_traded_at_the_maximum() {
    let Some(_turn) = may_lock(8 * MIB) else {
        return;
    };
    let pool = pool(8 * MIB);
    drop(fill(&pool, 16 * KIB));
    drop(pool.alloc(8 * MIB).unwrap());
    assert_eq!(locked(), 8 * MIB);
    // A small buffer does not hold on to the large region that it settled in.
    let _small = pool.alloc(KIB).unwrap();
    pool.trim();
    assert_eq!(locked(), page_size());
    let _large = pool.alloc(7 * MIB).unwrap();
    assert!(locked() <= 8 * MIB);
}

#[test]
fn the_maximum_gives_an_error_with_the_figures() {
    let Some(_turn) = may_lock(3 * MIB) else {
        return;
    };
    let pool = pool(3 * MIB);
    let held = fill(&pool, MIB);
    assert_eq!((held.len(), locked()), (3, 3 * MIB));
    assert_fails(pool.alloc(8192), ErrorKind::Exhausted, &["8192", "3145728", "max_size"]);
    for len in [3 * MIB + 1, isize::MAX as usize, usize::MAX] {
        let words = [&*len.to_string(), "3145728"];
        assert_fails(pool.alloc_timeout(len, Duration::MAX), ErrorKind::Exhausted, &words);
    }
    assert_eq!(pool.stats().waits, 0);
}

#[test]
#[cfg(target_pointer_width = "64")]
fn more_than_the_machine_has_is_refused() {
    let pool = pool(usize::MAX);
    for len in [1 << 50, isize::MAX as usize] {
        assert_fails(pool.alloc(len), ErrorKind::OutOfMemory, &["memory left"]);
    }
}

#[test]
fn a_waiter_times_out_or_gets_what_comes_back() {
    let Some(_turn) = may_lock(MIB) else { return };
    // The first size comes back through a cache, the second through the free space.
    for len in [KIB, MIB] {
        let pool = pool(MIB);
        let mut held = fill(&pool, len);
        let brief = Duration::from_millis(5);
        assert_fails(pool.alloc_timeout(len, brief), ErrorKind::Exhausted, &["timed out", "5ms"]);
        thread::scope(|scope| {
            let waiter = scope.spawn(|| pool.alloc_timeout(len, Duration::MAX));
            eventually(|| pool.stats().waits == 2);
            let address = held.pop().unwrap().as_ptr();
            assert_eq!(waiter.join().unwrap().unwrap().as_ptr(), address);
        });
    }
}

#[test]
fn threads_that_fit_between_them_never_fail() {
    let Some(_turn) = may_lock(2 * MIB) else {
        return;
    };
    for len in [page_size(), 256 * KIB] {
        let pool = pool(8 * len);
        thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| (0..5000).for_each(|_| drop(pool.alloc(len).unwrap())));
            }
        });
        let stats = pool.stats();
        assert_eq!(stats.hits + stats.misses, 40_000);
    }
}

#[test]
fn trim_reaches_the_caches_of_threads_that_sleep_or_have_ended() {
    let Some(_turn) = may_lock(8 * MIB) else {
        return;
    };
    let pool = pool(8 * MIB);
    let work = || drop([100, KIB, 64 * KIB, MIB].map(|len| pool.alloc(len).unwrap()));
    let barrier = Barrier::new(2);
    let left = thread::scope(|scope| {
        scope.spawn(work).join().unwrap();
        scope.spawn(|| (work(), barrier.wait(), barrier.wait(), work()));
        barrier.wait();
        let before = locked();
        pool.trim();
        (before, locked(), barrier.wait())
    });
    assert!(left.0 > 0);
    assert_eq!(left.1, 0);
}

#[test]
fn the_marks_keep_memory_ready_until_a_trim() {
    let Some(_turn) = may_lock(8 * MIB) else {
        return;
    };
    let pool = PinnedPool::builder().max_size(8 * MIB).marks(MIB, 4 * MIB).build().unwrap();
    let first = pool.alloc(2 * MIB).unwrap();
    eventually(|| pool.stats().pinned == 6 * MIB);
    let second = pool.alloc(4 * MIB).unwrap();
    assert_eq!(pool.stats().misses, 1);
    eventually(|| locked() == 8 * MIB);
    drop((first, second));
    pool.trim();
    assert_eq!(locked(), 0);
}

#[test]
fn a_buffer_outlives_its_pool() {
    let Some(_turn) = may_lock(4 * MIB) else {
        return;
    };
    let pool = pool(4 * MIB);
    let mut buffers = [KIB, 2 * MIB].map(|len| pool.alloc(len).unwrap());
    drop(pool);
    buffers.iter_mut().for_each(|buffer| buffer.fill(1));
    assert_eq!(locked(), 2 * MIB + page_size());
    drop(buffers);
    assert_eq!(locked(), 0);
}

#[test]
fn a_pool_works_in_a_thread_local_destructor() {
    struct Late(PinnedPool, Vec<PinnedBuf>);
    impl Drop for Late {
        fn drop(&mut self) {
            self.1.push(self.0.alloc(KIB).unwrap());
        }
    }
    thread_local!(static LATE: RefCell<Option<Late>> = const { RefCell::new(None) });

    let Some(_turn) = may_lock(2 * MIB) else {
        return;
    };
    let pool = pool(2 * MIB);
    let late = Late(pool.clone(), Vec::new());
    let work = || LATE.with_borrow_mut(|slot| slot.insert(late).1.push(pool.alloc(KIB).unwrap()));
    thread::scope(|scope| scope.spawn(work).join().unwrap());
    pool.trim();
    assert_eq!((locked(), pool.stats().hits), (0, 1));
}

#[test]
fn a_low_limit_is_named_with_its_cure_and_used_to_the_full() {
    let Some(_turn) = may_lock(MIB) else { return };
    in_child(|| {
        let limit = libc::rlimit { rlim_cur: MIB as _, rlim_max: MIB as _ };
        // SAFETY: both calls only lower this child's own rights. Root would ignore the limit.
        unsafe {
            assert_eq!(libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit), 0);
            assert!(libc::geteuid() != 0 || libc::setuid(65534) == 0);
        }
        let pool = PinnedPool::builder().initial_size(8 * MIB).build().unwrap();
        let words = ["RLIMIT_MEMLOCK", "1048576", "ulimit -l"];
        assert_fails(pool.alloc(2 * MIB), ErrorKind::LockLimit, &words);
        assert_eq!(fill(&pool, 64 * KIB).len(), 16);
        let all = pool.alloc(MIB).unwrap();
        assert_eq!(all.len(), locked());

        // The limit is a maximum, at which a caller can wait.
        assert_fails(pool.alloc_timeout(2 * MIB, Duration::MAX), ErrorKind::LockLimit, &words);
        let brief = Duration::from_millis(5);
        assert_fails(pool.alloc_timeout(MIB, brief), ErrorKind::LockLimit, &["timed out"]);
        thread::scope(|scope| {
            let waiter = scope.spawn(|| pool.alloc_timeout(MIB, FOREVER));
            eventually(|| pool.stats().waits == 2);
            drop(all);
            waiter.join().unwrap().unwrap();
        });
    });
}

#[test]
fn contradictory_settings_are_named() {
    let builder = || PinnedPool::builder().max_size(MIB);
    for (builder, word) in [
        (builder().max_size(0), "max_size"),
        (builder().initial_size(2 * MIB), "initial_size"),
        (builder().marks(2, 1), "low mark"),
        (builder().marks(1, 2 * MIB), "target mark"),
        (builder().node(u32::MAX), "node 4294967295"),
    ] {
        assert_fails(builder.build(), ErrorKind::InvalidInput, &[word]);
    }
}

#[test]
fn a_buffer_takes_new_contents_in_place() {
    let Some(_turn) = may_lock(MIB) else { return };
    let pool = pool(MIB);
    let mut buffer = pool.alloc(1000).unwrap();
    let (address, before) = (buffer.as_ptr(), pool.stats());
    buffer.assign(&[1.5_f64, 2.5]).unwrap();
    assert_fails(buffer.assign(&[0_u8; 1025]), ErrorKind::InvalidInput, &["1025", "1024"]);
    assert_eq!(bytemuck::cast_slice::<u8, f64>(&buffer), [1.5, 2.5]);
    buffer.set_len(0).unwrap();
    assert!(buffer.is_empty());
    buffer.set_len(buffer.capacity()).unwrap();
    assert_eq!((buffer.as_ptr(), pool.stats()), (address, before));
}

#[test]
fn a_buffer_is_written_like_a_vector_that_cannot_grow() {
    let Some(_turn) = may_lock(MIB) else { return };
    let mut buffer = pool(MIB).alloc(256).unwrap();
    buffer.clear();
    write!(buffer, "batch {}", 12).unwrap();
    buffer.write_all(b"!").unwrap();
    assert_eq!(*buffer, *b"batch 12!");
    assert_eq!(buffer.write_all(&[0; 256]).unwrap_err().kind(), io::ErrorKind::WriteZero);
    assert_eq!(buffer.len(), 256);
}

#[test]
fn an_error_becomes_an_io_error_and_back() {
    let error = io::Error::from(pool(MIB).alloc(2 * MIB).unwrap_err());
    assert!(error.kind() == io::ErrorKind::OutOfMemory && error.to_string().contains("max_size"));
    assert_eq!(error.downcast::<Error>().unwrap().kind(), ErrorKind::Exhausted);
}

#[test]
fn a_reserve_serves_any_size_without_pinning() {
    let Some(_turn) = may_lock(8 * MIB) else { return };
    let pool = pool(64 * MIB);
    pool.reserve(8 * MIB).unwrap();
    pool.reserve(6 * MIB).unwrap();
    let _held = [KIB, 5 * MIB, 2 * MIB].map(|len| pool.alloc(len).unwrap());
    assert_eq!((locked(), pool.stats().misses), (8 * MIB, 0));
    assert_fails(pool.reserve(65 * MIB), ErrorKind::Exhausted, &["max_size"]);
}

#[test]
fn listed_regions_stay_pinned_until_the_list_is_dropped() {
    let Some(_turn) = may_lock(8 * MIB) else { return };
    let pool = pool(8 * MIB);
    let early = [2 * MIB, 3 * MIB].map(|len| pool.alloc(len).unwrap());
    let regions = pool.regions().unwrap();
    for buffer in early {
        let region = regions.iter().nth(regions.index_of(&buffer[1..]).unwrap()).unwrap();
        assert_eq!((region.addr().get(), region.len()), (buffer.as_ptr().addr(), buffer.len()));
    }
    let held = [3 * MIB, 3 * MIB].map(|len| pool.alloc(len).unwrap());
    assert_eq!(regions.index_of(&held[1]), None);
    drop(held);
    pool.trim();
    assert_eq!(locked(), 5 * MIB);
    drop(pool);
    assert_eq!(locked(), 5 * MIB);
    drop(regions);
    assert_eq!(locked(), 0);
}
