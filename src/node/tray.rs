//! Trays: where workers leave a shard's bookkeeping to a helper that has a CPU to itself.
//!
//! A tray holds one batch. Workers put freed blocks on some and order prepared blocks on others.
//! A worker only ever tries a tray's lock. If it is taken, or no tray is in the right state, the
//! worker does the work itself.

use crate::node::shard::{self, Shard};
use crate::node::{Arena, permanent};
use crate::policy::class::Class;
use crate::sys::bell::Call;
use crate::sys::lock::{Guard, Hold, Lock};
use core::sync::atomic::{AtomicU8, AtomicUsize, Ordering::Relaxed};

/// The largest batch that a bin moves.
const BATCH_MAX: usize = 256;

/// Of each kind. More would only let the helper fall further behind.
const TRAYS: usize = 4;

const EMPTY: u8 = 0;
/// Holds blocks for the helper to free.
const FREED: u8 = 1;
/// Waits for the helper to fill it.
const ORDERED: u8 = 2;
/// Holds blocks for a worker to collect.
const READY: u8 = 3;

struct Batch {
    class: Class,
    len: usize,
    blocks: [AtomicUsize; BATCH_MAX],
}

#[repr(align(128))]
struct Tray {
    /// These two change under the lock. Without it they are hints.
    state: AtomicU8,
    bytes: AtomicUsize,
    batch: Lock<Batch>,
}

pub struct Trays {
    for_freed: [Tray; TRAYS],
    for_orders: [Tray; TRAYS],
}

fn copy(from: &[AtomicUsize], to: &[AtomicUsize]) {
    from.iter().zip(to).for_each(|(from, to)| to.store(from.load(Relaxed), Relaxed));
}

impl Tray {
    fn try_lock_if(&self, state: u8) -> Option<Guard<'_, Batch>> {
        let is_so = || self.state.load(Relaxed) == state;
        is_so().then(|| self.batch.try_lock()).flatten().filter(|_| is_so())
    }

    fn set(&self, _batch: &Batch, state: u8, bytes: usize) {
        self.bytes.store(bytes, Relaxed);
        self.state.store(state, Relaxed);
    }

    /// Frees whatever the tray holds, and cancels its order.
    fn clear(&self, batch: &Batch, arena: &Arena) {
        if matches!(self.state.load(Relaxed), FREED | READY) {
            // SAFETY: in these states the tray owns its blocks.
            unsafe { shard::send_home(&batch.blocks[..batch.len], arena) };
        }
        self.set(batch, EMPTY, 0);
    }
}

impl Shard {
    fn all_trays(&self) -> impl Iterator<Item = &'static Tray> + use<> {
        self.trays
            .get()
            .into_iter()
            .flat_map(|trays| trays.for_freed.iter().chain(&trays.for_orders))
    }

    pub(super) fn tray_locks(&self) -> impl Iterator<Item = &'static dyn Hold> + use<> {
        self.all_trays().map(|tray| &tray.batch as &dyn Hold)
    }

    /// The trays, if a helper serves them.
    #[inline]
    pub fn served_trays(&self, arena: &Arena) -> Option<&'static Trays> {
        arena.desk.takes_errands.load(Relaxed).then(|| self.trays.get()).flatten()
    }
}

impl Trays {
    /// Leaves `blocks`, of so many `bytes`, for the helper to free, if a tray is empty.
    ///
    /// # Safety
    /// The blocks are small, in use, and the caller's to free.
    pub unsafe fn hand_over(&self, blocks: &[AtomicUsize], bytes: usize, arena: &Arena) -> bool {
        let empty = self.for_freed.iter().find_map(|tray| Some((tray, tray.try_lock_if(EMPTY)?)));
        let Some((tray, mut batch)) = empty.filter(|_| blocks.len() <= BATCH_MAX) else {
            return false;
        };
        copy(blocks, &batch.blocks);
        batch.len = blocks.len();
        tray.set(&batch, FREED, bytes);
        drop(batch);
        arena.desk.bell.ring(Call::Errand);
        true
    }

    /// Fills the end of `slots` with prepared blocks of `class`, if there are any, and orders the
    /// next batch. Returns how many it got.
    pub fn collect(&self, class: Class, slots: &[AtomicUsize], arena: &Arena) -> usize {
        let tray = &self.for_orders[class.index() % TRAYS];
        let is_ours = |batch: &Guard<Batch>| batch.class == class && batch.len <= slots.len();
        let ready = tray.try_lock_if(READY).filter(is_ours);
        let count = ready.as_ref().map_or(0, |batch| batch.len);
        let Some(mut batch) = ready.or_else(|| tray.try_lock_if(EMPTY)) else {
            return 0;
        };
        copy(&batch.blocks[..count], &slots[slots.len() - count..]);
        (batch.class, batch.len) = (class, slots.len().min(BATCH_MAX));
        tray.set(&batch, ORDERED, 0);
        drop(batch);
        arena.desk.bell.ring(Call::Errand);
        count
    }
}

impl Arena {
    /// Serves every tray that waits, giving trays to shards that have none. Says whether any did.
    pub fn run_errands(&self) -> bool {
        let mut worked = false;
        for shard in self.shards_of_threads() {
            if shard.trays.get().is_none() {
                let _guard = self.mapping.lock();
                // SAFETY: zeroes are empty trays.
                unsafe { permanent::zeroed::<Trays>() }
                    .into_iter()
                    .for_each(|trays| shard.trays.set(trays));
            }
            for tray in shard.all_trays() {
                if let Some(batch) = tray.try_lock_if(FREED) {
                    tray.clear(&batch, self);
                    worked = true;
                } else if let Some(mut batch) = tray.try_lock_if(ORDERED) {
                    let slots = &batch.blocks[..batch.len];
                    let count = shard.take(self, batch.class, slots, None);
                    copy(&slots[slots.len() - count..], slots);
                    batch.len = count;
                    tray.set(
                        &batch,
                        if count > 0 { READY } else { EMPTY },
                        count * batch.class.size(),
                    );
                    worked = true;
                }
            }
        }
        worked
    }

    fn trays(&self) -> impl Iterator<Item = &'static Tray> {
        self.shards_of_threads().flat_map(Shard::all_trays)
    }

    pub fn has_errands(&self) -> bool {
        self.trays().any(|tray| matches!(tray.state.load(Relaxed), FREED | ORDERED))
    }

    pub fn bytes_on_trays(&self) -> usize {
        self.trays().map(|tray| tray.bytes.load(Relaxed)).sum()
    }

    pub fn clear_trays(&self) {
        self.trays().for_each(|tray| tray.clear(&tray.batch.lock(), self));
    }
}
