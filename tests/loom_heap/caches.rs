//! A cache's owner against those who sweep it: bins, chunk slots and the keeper's sleep.

use crate::bell::Call;
use crate::bin::Bin;
use crate::cache::Cache;
use crate::node::desk::announce_idle_memory;
use crate::slots::Chunk;
use crate::sweep;
use crate::sync::{self, AtomicUsize};
use crate::thread::local;
use crate::world::{BLOCKS, assert_accounted, free, freed, model, world, write_to, zeroed};
use loom::thread::spawn;

/// The calls that the cache's thread makes, in the order in which `thread::small` makes them.
struct Owner {
    cache: &'static Cache,
    bin: &'static Bin,
}

impl Owner {
    /// Makes this thread the owner of a cache with `blocks` in its bin.
    fn new(blocks: &[usize]) -> Self {
        let cache = world().cache;
        let owner = Self { cache, bin: &cache.bins[0] };
        cache.arena.set(world().arena);
        local::CACHE.with(|current| current.set(cache));
        owner.restack();
        blocks.iter().for_each(|&block| owner.free(block));
        owner
    }

    fn restack(&self) {
        let _guard = self.cache.lock.lock();
        // SAFETY: this thread is the owner and holds the lock.
        unsafe { self.bin.replace_stack(zeroed::<[AtomicUsize; BLOCKS.len()]>()) };
    }

    fn pop(&self) -> Option<usize> {
        // SAFETY: this thread is the owner, and retreats.
        let block = unsafe { self.bin.pop() }.map(write_to);
        if block.is_none() {
            self.bin.retreat();
        }
        block
    }

    /// Runs `work` as a miss does.
    fn reopened<R>(&self, work: impl FnOnce() -> R) -> R {
        let guard = self.cache.lock.lock();
        let was_open = self.bin.is_open();
        // SAFETY: this thread is the owner and holds the lock.
        unsafe { self.bin.reopen() };
        let result = work();
        drop(guard);
        if !was_open {
            announce_idle_memory();
        }
        result
    }

    fn allocate(&self) -> Option<usize> {
        self.pop().or_else(|| self.reopened(|| self.pop()))
    }

    fn free(&self, block: usize) {
        write_to(block);
        // SAFETY: this thread is the owner.
        let push = || unsafe { self.bin.push(block) };
        assert!(push() || self.reopened(push));
    }

    fn rest(&self) -> Vec<usize> {
        std::iter::from_fn(|| self.allocate()).collect()
    }
}

/// Sweeps bins and nothing else, which keeps the models small. It takes those that were idle.
fn sweep_idle_bins() {
    sweep::before_growth(world().arena, 0);
}

#[test]
fn a_block_goes_to_a_pop_or_to_the_sweeper() {
    model(2, || {
        let owner = Owner::new(&BLOCKS[..2]);
        owner.bin.was_idle();
        let sweeper = spawn(sweep_idle_bins);
        let popped = [owner.pop(), owner.pop(), owner.pop()];
        sweeper.join().unwrap();
        assert_accounted(&BLOCKS[..2], popped.into_iter().flatten().chain(owner.rest()));
    });
}

#[test]
fn an_owner_frees_and_reopens_its_bin_during_a_sweep() {
    model(2, || {
        let owner = Owner::new(&BLOCKS[..1]);
        let sweeper = spawn(sweep::everything);
        owner.free(BLOCKS[1]);
        let block = owner.allocate();
        owner.free(BLOCKS[2]);
        sweeper.join().unwrap();
        assert_accounted(&BLOCKS, block.into_iter().chain(owner.rest()));
    });
}

#[test]
fn an_owner_changes_its_stack_and_ends_during_a_sweep() {
    model(2, || {
        let owner = Owner::new(&BLOCKS[..2]);
        let sweeper = spawn(sweep::everything);
        owner.restack();
        let block = owner.pop();
        Cache::empty_own();
        sweeper.join().unwrap();
        assert_accounted(&BLOCKS[..2], block);
    });
}

#[test]
fn no_sweeper_relies_on_a_fence_that_came_before_anothers_closing() {
    model(2, || {
        let owner = Owner::new(&BLOCKS[..1]);
        let sweepers = [spawn(sweep::everything), spawn(sweep::everything)];
        owner.reopened(|| {});
        let block = owner.pop();
        sweepers.into_iter().for_each(|sweeper| sweeper.join().unwrap());
        assert_accounted(&BLOCKS[..1], block.into_iter().chain(owner.rest()));
    });
}

#[test]
fn a_sleeping_owner_loses_its_blocks_only_if_there_is_a_heavy_fence() {
    for (is_refused, swept) in [(false, &BLOCKS[..]), (true, &[])] {
        model(2, move || {
            let owner = Owner::new(&BLOCKS);
            if is_refused {
                sync::refuse_heavy_fences();
            }
            spawn(sweep::everything).join().unwrap();
            assert!(freed() == swept && sweep::is_finished());
            assert_accounted(&BLOCKS, owner.rest());
        });
    }
}

#[test]
fn a_chunk_goes_to_its_owner_or_to_one_of_two_other_threads() {
    model(3, || {
        sync::store_by_swapping();
        let cache = world().cache;
        let put = |block| {
            if !cache.slots.put(Chunk::new(write_to(block), 1)) {
                free(block);
            }
        };
        cache.slots.open_one();
        let others = [(); 2].map(|()| spawn(|| cache.release_chunks()));
        put(BLOCKS[0]);
        let taken = cache.slots.take(|chunk| chunk.pages() == 1).map(|it| write_to(it.address()));
        put(BLOCKS[1]);
        others.into_iter().for_each(|other| _ = other.join().unwrap());
        cache.release_chunks();
        assert_accounted(&BLOCKS[..2], taken);
    });
}

/// Returns once the keeper has a reason to tick.
fn rest_as_keeper() {
    while sweep::is_finished() {
        world().arena.desk.bell.sleep([Call::Freed], None, || !sweep::is_finished());
    }
}

#[test]
fn the_keeper_does_not_sleep_through_the_opening_of_a_bin() {
    model(3, || {
        let owner = Owner::new(&[]);
        Cache::empty_own();
        let keeper = spawn(rest_as_keeper);
        owner.free(BLOCKS[0]);
        keeper.join().unwrap();
    });
}

#[test]
fn the_keeper_does_not_sleep_through_the_opening_of_a_slot() {
    model(3, || {
        let keeper = spawn(rest_as_keeper);
        if world().cache.slots.open_one() {
            announce_idle_memory();
        }
        keeper.join().unwrap();
    });
}
