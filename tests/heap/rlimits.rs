//! `ulimit -v`, `ulimit -d` and `mlockall`, under which even an untouched mapping has a price.

use crate::support::kernel::{Mapping, resident};
use crate::support::*;

const LIMIT: usize = 512 * MIB;

pub fn limited(resource: u32, bytes: usize) -> Child {
    let limit = libc::rlimit { rlim_cur: bytes as _, rlim_max: bytes as _ };
    // Each thread would otherwise have glibc reserve 64 MiB for an arena that it hardly uses.
    let child = Child::new().env("MALLOC_ARENA_MAX", "1");
    // SAFETY: this is a plain system call.
    unsafe {
        child.after("the resource limit can't be raised", move || {
            libc::setrlimit(resource as _, &raw const limit)
        })
    }
}

#[test]
fn most_of_an_address_space_limit_is_usable_at_one_size_after_another() {
    for resource in [libc::RLIMIT_AS, libc::RLIMIT_DATA] {
        limited(resource, LIMIT).run(|| {
            for size in [4 * KIB, CHUNK, 200 * KIB, 100 * MIB, 360 * MIB] {
                let held = fill_until_refused(size, LIMIT);
                let bytes = held.len() * size;
                held.iter().for_each(Block::verify);
                drop(held);
                check!(bytes, >= LIMIT / 100 * 70, "blocks of {size}");
            }
            exercise();
        });
    }
}

#[test]
fn the_heap_leaves_address_space_for_stacks_and_mappings() {
    limited(libc::RLIMIT_AS, LIMIT).run(|| {
        let held = mixed_blocks(128 * MIB, 1);
        let team = Worker::team(16);
        team.iter().for_each(|worker| worker.run(|| drop(blocks(MIB, KIB))));
        assert!(Mapping::new(240 * MIB).is_some());
        drop((held, blocks(256 * MIB, CHUNK)));
        numaheap::trim();
        assert!(Mapping::new(400 * MIB).is_some(), "trimmed memory still counts against the limit");
    });
}

#[test]
fn scattered_free_memory_gives_its_addresses_to_a_large_request() {
    limited(libc::RLIMIT_AS, LIMIT).run(|| {
        let mut held = blocks(400 * MIB, CHUNK);
        held.retain(|block| (block.start().addr() / CHUNK).is_multiple_of(5));
        drop(Block::filled(280 * MIB));
        held.iter().for_each(Block::verify);
    });
}

#[test]
fn realloc_under_an_address_space_limit_succeeds_or_leaves_the_block_intact() {
    limited(libc::RLIMIT_AS, LIMIT).run(|| {
        let mut vector = Block::filled(MIB);
        while vector.try_resize(vector.size() + vector.size() / 4) {
            vector = vector.fill();
        }
        vector.verify();
        check!(vector.size(), >= LIMIT / 100 * 70);
    });
}

#[test]
fn a_limit_that_arrives_later_is_met_with_null() {
    in_child(|| {
        exercise();
        let bytes = kernel::bytes("/proc/self/status", "VmSize") + 256 * MIB;
        let limit = libc::rlimit { rlim_cur: bytes as _, rlim_max: bytes as _ };
        // SAFETY: the kernel only reads the limit.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_AS, &raw const limit) }, 0);
        let held = fill_until_refused(CHUNK, bytes).len() * CHUNK;
        check!(held, >= 220 * MIB);
        exercise();
    });
}

fn lock_all(flags: i32) {
    // SAFETY: locking changes no contents.
    assert_eq!(unsafe { libc::mlockall(flags) }, 0);
}

#[test]
fn under_mlockall_the_heap_locks_little_more_than_it_uses() {
    for flags in [0, libc::MCL_ONFAULT] {
        limited(libc::RLIMIT_MEMLOCK, GIB).with("DECAY", "100ms").run(|| {
            lock_all(libc::MCL_CURRENT | libc::MCL_FUTURE | flags);
            check!(resident(), < 32 * MIB);
            (0..2).for_each(|_| exercise());
            check!(kernel::peak(), < 320 * MIB);
        });
    }
}

#[test]
fn under_mlockall_the_limit_holds() {
    limited(libc::RLIMIT_MEMLOCK, GIB).with("LIMIT", "256M").run(|| {
        lock_all(libc::MCL_CURRENT | libc::MCL_FUTURE);
        let before = resident();
        let held = fill_until_refused(CHUNK, 512 * MIB);
        check!(held.len() * CHUNK, >= 224 * MIB);
        check!(resident() - before, <= 260 * MIB);
    });
}

/// An ordinary user may lock 8 MiB, and every new mapping counts.
#[test]
fn under_mlockall_with_a_small_allowance_the_heap_returns_null_and_recovers() {
    limited(libc::RLIMIT_MEMLOCK, 8 * MIB).run(|| {
        lock_all(libc::MCL_FUTURE);
        for size in [4 * KIB, MIB, 4 * KIB] {
            let held = fill_until_refused(size, 16 * MIB).len() * size;
            check!(held, >= 4 * MIB, "blocks of {size}");
            numaheap::trim();
            Block::zeroed(2 * MIB).verify_zeroes(0..2 * MIB);
        }
    });
}

/// The kernel refuses to discard locked pages, so they are not zero when they come round again.
#[test]
fn a_block_that_was_freed_while_locked_is_cleared_for_alloc_zeroed() {
    limited(libc::RLIMIT_MEMLOCK, 8 * MIB).run(|| {
        let held = blocks(24 * MIB, CHUNK);
        // SAFETY: locking changes no contents.
        assert_eq!(unsafe { libc::mlock(held[1].start().add(MIB).cast(), MIB) }, 0);
        drop(held);
        numaheap::trim();
        [CHUNK; 4].map(Block::zeroed).iter().for_each(|block| block.verify_zeroes(0..CHUNK));
    });
}
