//! Batches of blocks on their way between workers, the helper and a sweeper.

use crate::bell::Call;
use crate::policy::class::Class;
use crate::sync::{AtomicUsize, Ordering::Relaxed};
use crate::tray::Trays;
use crate::world::{BLOCKS, assert_accounted, free, freed, model, world, write_to, zeroed};
use loom::thread::spawn;

fn trays() -> &'static Trays {
    world().shard.trays.set(zeroed());
    world().shard.trays.get().unwrap()
}

fn hand_over(trays: &Trays, block: usize) {
    let batch = zeroed::<[AtomicUsize; 1]>();
    batch[0].store(write_to(block), Relaxed);
    // SAFETY: the block is ours.
    if !unsafe { trays.hand_over(batch, Class.size(), world().arena) } {
        free(block);
    }
}

#[test]
fn a_freed_batch_is_unpacked_or_served_once() {
    model(2, || {
        let (trays, mut kept) = (trays(), Vec::new());
        hand_over(trays, BLOCKS[0]);
        let freer = spawn(|| hand_over(trays, BLOCKS[1]));
        let helper = spawn(|| world().arena.run_errands());
        world().shard.unpack(world().arena, |block, _| {
            kept.push(write_to(block));
            true
        });
        freer.join().unwrap();
        helper.join().unwrap();
        world().arena.clear_trays();
        assert_eq!(world().arena.bytes_on_trays(), 0);
        assert_accounted(&BLOCKS[..2], kept);
    });
}

#[test]
fn a_prepared_batch_is_collected_or_swept_once() {
    for (is_prepared, sweeps) in [(false, false), (true, false), (true, true)] {
        model(2, move || {
            let (trays, arena) = (trays(), world().arena);
            world().in_spans.borrow_mut().extend(&BLOCKS[..2]);
            let collect = || {
                let slot = zeroed::<[AtomicUsize; 1]>();
                (trays.collect(Class, slot, arena) == 1).then(|| write_to(slot[0].load(Relaxed)))
            };
            assert_eq!(collect(), None);
            assert!(!is_prepared || arena.run_errands());
            let other =
                spawn(move || if sweeps { arena.clear_trays() } else { _ = arena.run_errands() });
            let collected = [collect(), collect()];
            other.join().unwrap();
            arena.clear_trays();
            let held = collected.into_iter().flatten().chain(world().in_spans.take());
            assert_accounted(&BLOCKS[..2], held);
        });
    }
}

#[test]
fn a_dedicated_helper_does_not_sleep_through_an_errand() {
    model(2, || {
        let (trays, arena) = (trays(), world().arena);
        arena.desk.takes_errands.store(true, Relaxed);
        let worker = spawn(|| hand_over(trays, BLOCKS[0]));
        while !arena.run_errands() {
            arena.desk.bell.sleep([Call::Errand], None, || arena.has_errands());
            loom::thread::yield_now();
        }
        worker.join().unwrap();
        assert_eq!(freed(), BLOCKS[..1]);
    });
}
