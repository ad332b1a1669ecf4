//! A forked child: its buffers keep their contents, and it never calls the driver.

use crate::device::Driver;
use crate::support::*;
use numaheap::pinned::{ErrorKind, PinnedPool};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

#[test]
fn a_child_has_its_own_copy_of_each_buffer_and_can_build_a_pool() {
    let Some(_turn) = may_lock(8 * MIB) else {
        return;
    };
    for builder in [PinnedPool::builder(), Driver::new().builder(), Driver::with_fence().builder()]
    {
        let pool = builder.build().unwrap();
        let lens = [KIB, 300, 5000, 300, 3 * MIB, 200 * KIB, 200 * KIB];
        let mut buffers = Vec::from(lens.map(|len| pool.alloc(len).unwrap()));
        drop([5, 1].map(|index| buffers.remove(index)));
        // These are borrowed before the fork, so no check in `deref` could protect them.
        let mut slices = Vec::from_iter(buffers.iter_mut().map(|buffer| &mut **buffer));
        let expected = |slice: &[u8]| pattern(slice.len() as u64, slice.len());
        slices.iter_mut().for_each(|slice| slice.copy_from_slice(&expected(slice)));
        in_child(|| {
            for slice in &mut slices {
                assert!(**slice == *expected(slice));
                slice.fill(2);
            }
            in_child(|| assert_eq!(slices[3][MIB], 2));
            assert_fails(pool.alloc(KIB), ErrorKind::Forked, &["after fork"]);
            let own = PinnedPool::builder().build().unwrap();
            assert_eq!(own.alloc(2 * MIB).unwrap().len(), locked());
        });
        assert!(slices.iter().all(|slice| **slice == *expected(slice)));
    }
}

#[test]
fn a_child_shares_no_page_of_a_back_ends_and_gets_no_copy_of_free_memory() {
    let pool = Driver::with_fence().builder().initial_size(64 * MIB).build().unwrap();
    let buffer = pool.alloc(4 * MIB).unwrap();
    drop(pool.alloc(24 * MIB));
    assert!(Smaps::at(buffer.as_ptr()).unwrap().has_flag("dc"));
    in_child(|| {
        let mut pages = vec![0; 64 * MIB / page_size()];
        // SAFETY: the kernel writes one byte for each page of the region.
        unsafe { libc::mincore(buffer.as_ptr().cast_mut().cast(), 64 * MIB, pages.as_mut_ptr()) };
        let resident = pages.iter().filter(|&page| page & 1 == 1).count() * page_size();
        assert!((4 * MIB..=6 * MIB).contains(&resident), "{resident}");
    });
}

#[test]
fn a_child_never_calls_the_driver() {
    let driver = Driver::new();
    let (pool, control, memory) = (driver.pool(8 * MIB), driver.stream(0), driver.memory(KIB));
    let stream = control.join(&pool);
    control.stall(true);
    stream.upload(&[1_u8; KIB], &mut memory.all()).unwrap();
    let buffer = || pool.alloc(KIB).unwrap();
    let transfer = || stream.download_pinned::<u8>(&memory.all(), buffer()).unwrap();
    let held = (transfer(), transfer(), buffer(), buffer(), pool.alloc(4 * MIB).unwrap());
    let mut all = Some((held, stream, pool));
    in_child(|| {
        let before = driver.entries();
        let ((awaited, dropped, released, small, large), stream, pool) = all.take().unwrap();
        for result in [
            awaited.is_done().map(drop),
            awaited.wait().map(drop),
            stream.release(released),
            stream.upload(&[1_u8; KIB], &mut memory.all()),
        ] {
            assert_fails(result, ErrorKind::Forked, &[]);
        }
        pool.trim();
        assert_eq!(pool.stats().pinned, 0);
        drop((dropped, stream, pool, small, large));
        assert_eq!(driver.entries(), before);
    });
    control.stall(false);
    let ((awaited, ..), ..) = all.unwrap();
    assert_eq!(*awaited.wait().unwrap(), [1; KIB]);
}

#[test]
fn a_childs_own_stream_refuses_the_last_buffer_of_an_inherited_pool() {
    let (inherited, own) = (Driver::new(), Driver::new());
    // The pool is gone, so only the buffer keeps its back end.
    let mut buffer = Some(inherited.pool(8 * MIB).alloc(4 * MIB).unwrap());
    in_child(|| {
        let threads = || std::fs::read_dir("/proc/self/task").unwrap().count();
        let (pool, control) = (own.pool(MIB), own.stream(0));
        let stream = control.join(&pool);
        let before = (threads(), inherited.entries(), inherited.holders());
        assert_fails(stream.release(buffer.take().unwrap()), ErrorKind::Forked, &[]);
        eventually(|| threads() == before.0);
        assert_eq!((threads(), inherited.entries(), inherited.holders()), before);
    });
}

#[test]
fn forking_is_safe_while_other_threads_pin_and_unpin() {
    let Some(_turn) = may_lock(8 * MIB) else {
        return;
    };
    for builder in [PinnedPool::builder(), Driver::with_fence().builder()] {
        let (pool, stop) = (builder.build().unwrap(), AtomicBool::new(false));
        thread::scope(|scope| {
            scope.spawn(|| {
                while !stop.load(SeqCst) {
                    drop(pool.alloc(2 * MIB));
                    pool.trim();
                }
            });
            let forks = scope.spawn(|| {
                for round in 0..30 {
                    let mut buffer = pool.alloc(MIB).ok();
                    buffer.as_mut().unwrap().fill(round);
                    in_child(|| {
                        assert!(*buffer.take().unwrap() == *vec![round; MIB]);
                        pool.trim();
                        PinnedPool::builder().build().unwrap().alloc(1).unwrap();
                    });
                }
            });
            let result = forks.join();
            stop.store(true, SeqCst);
            result.unwrap();
        });
    }
}
