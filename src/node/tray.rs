//! Trays: how batches of small blocks pass between threads without going through their spans.
//!
//! A thread that has freed a shard's blocks leaves them on one of its trays, from which the shard's
//! own thread sorts them straight into its bins. A helper with a CPU to itself takes on more:
//! workers leave it their surplus too, and order prepared batches.
//!
//! A worker only ever tries a tray's lock. If it is taken, or no tray is in the right state, the
//! worker goes to the spans itself.

use crate::node::desk::announce_idle_memory;
use crate::node::region::Tag;
use crate::node::shard::{self, Shard};
use crate::node::{Arena, permanent};
use crate::policy::bins::OUTBOUND_BLOCKS;
use crate::policy::class::Class;
use crate::sys::bell::Call;
use crate::sys::lock::{Guard, Hold, Lock};
use crate::sys::sync::{AtomicU8, AtomicUsize, Ordering::Relaxed};

/// Enough for a burst of frees. More would only hold memory for a thread that has no use for it.
const FOR_FREED: usize = 8;

/// Classes share these, by their index.
const FOR_ORDERS: usize = 4;

/// Fewer blocks than this are not worth a tray.
const BATCH_MIN: usize = 32;

const EMPTY: u8 = 0;
/// Holds blocks that the program has freed.
const FREED: u8 = 1;
/// Waits for the helper to fill it.
const ORDERED: u8 = 2;
/// Holds blocks for a worker to collect.
const READY: u8 = 3;

struct Batch {
    class: Class,
    len: usize,
    blocks: [AtomicUsize; OUTBOUND_BLOCKS],
}

#[repr(align(128))]
struct Tray {
    /// These two change under the lock. Without it they are hints.
    state: AtomicU8,
    bytes: AtomicUsize,
    batch: Lock<Batch>,
}

pub struct Trays {
    for_freed: [Tray; FOR_FREED],
    for_orders: [Tray; FOR_ORDERS],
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

    /// The trays, which are made when they are first needed.
    fn trays_or_new(&self) -> Option<&'static Trays> {
        self.trays.get().or_else(|| {
            let _guard = self.arena()?.mapping.try_lock()?;
            if self.trays.get().is_none() {
                // SAFETY: zeroes are empty trays.
                self.trays.set(unsafe { permanent::zeroed() }?);
            }
            self.trays.get()
        })
    }

    /// The trays, if a helper serves them.
    #[inline]
    pub fn served_trays(&self, arena: &Arena) -> Option<&'static Trays> {
        arena.desk.takes_errands.load(Relaxed).then(|| self.trays.get()).flatten()
    }

    /// Offers one batch of freed blocks to `keep`, and frees those that it declines. Says whether
    /// there was a batch.
    #[inline]
    pub fn unpack(&self, arena: &Arena, mut keep: impl FnMut(usize, Class) -> bool) -> bool {
        let mut trays = self.trays.get().into_iter().flat_map(|trays| &trays.for_freed);
        let Some((tray, mut batch)) = trays.find_map(|tray| Some((tray, tray.try_lock_if(FREED)?)))
        else {
            return false;
        };
        let mut declined = 0;
        for block in batch.blocks[..batch.len].iter().map(|entry| entry.load(Relaxed)) {
            // SAFETY: the block is in a span.
            if !unsafe { Tag::of(block) }.class().is_some_and(|class| keep(block, class)) {
                batch.blocks[declined].store(block, Relaxed);
                declined += 1;
            }
        }
        batch.len = declined;
        tray.clear(&batch, arena);
        true
    }
}

/// Does what [`shard::send_home`] does, by way of the shards' trays where they have room.
///
/// # Safety
/// The blocks are small, in use, and the caller's to free.
pub unsafe fn post_home(mut blocks: &[AtomicUsize], from: &Arena) {
    // SAFETY: the blocks are in spans.
    let tag = |entry: &AtomicUsize| unsafe { Tag::of(entry.load(Relaxed)) };
    while let Some(owner) = blocks.first().map(|first| tag(first).owner.load(Relaxed)) {
        let (mut others, mut bytes) = (0, 0);
        for entry in blocks {
            if tag(entry).owner.load(Relaxed) == owner {
                bytes += tag(entry).class().map_or(0, Class::size);
            } else {
                let other = entry.load(Relaxed);
                entry.store(blocks[others].load(Relaxed), Relaxed);
                blocks[others].store(other, Relaxed);
                others += 1;
            }
        }
        let batch;
        (blocks, batch) = blocks.split_at(others);
        let shard =
            Shard::numbered(owner).filter(|shard| batch.len() >= BATCH_MIN && shard.has_threads());
        let post = |shard: &&Shard| {
            let trays = shard.trays_or_new().zip(shard.arena());
            // SAFETY: as the caller promises.
            trays.is_some_and(|(trays, arena)| unsafe { trays.hand_over(batch, bytes, arena) })
        };
        match shard.filter(post) {
            Some(shard) => shard.note_freed(batch.len(), from),
            // SAFETY: as the caller promises.
            None => _ = unsafe { shard::send_home(batch, from) },
        }
    }
}

impl Trays {
    /// Leaves the shard's own `blocks`, of so many `bytes`, on a tray, if one is empty.
    ///
    /// # Safety
    /// The blocks are small, in use, and the caller's to free.
    pub unsafe fn hand_over(&self, blocks: &[AtomicUsize], bytes: usize, arena: &Arena) -> bool {
        let empty = self.for_freed.iter().find_map(|tray| Some((tray, tray.try_lock_if(EMPTY)?)));
        let Some((tray, mut batch)) = empty.filter(|_| blocks.len() <= OUTBOUND_BLOCKS) else {
            return false;
        };
        copy(blocks, &batch.blocks);
        batch.len = blocks.len();
        tray.set(&batch, FREED, bytes);
        drop(batch);
        if arena.desk.takes_errands.load(Relaxed) {
            arena.desk.bell.ring(Call::Errand);
        }
        announce_idle_memory();
        true
    }

    /// Fills the end of `entries` with prepared blocks of `class`, if there are any, and orders the
    /// next batch. Returns how many it got.
    pub fn collect(&self, class: Class, entries: &[AtomicUsize], arena: &Arena) -> usize {
        let tray = &self.for_orders[class.index() % FOR_ORDERS];
        let is_ours = |batch: &Guard<Batch>| batch.class == class && batch.len <= entries.len();
        let ready = tray.try_lock_if(READY).filter(is_ours);
        let count = ready.as_ref().map_or(0, |batch| batch.len);
        let Some(mut batch) = ready.or_else(|| tray.try_lock_if(EMPTY)) else {
            return 0;
        };
        copy(&batch.blocks[..count], &entries[entries.len() - count..]);
        (batch.class, batch.len) = (class, entries.len().min(OUTBOUND_BLOCKS));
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
            shard.trays_or_new();
            for tray in shard.all_trays() {
                if let Some(batch) = tray.try_lock_if(FREED) {
                    tray.clear(&batch, self);
                    worked = true;
                } else if let Some(mut batch) = tray.try_lock_if(ORDERED) {
                    let entries = &batch.blocks[..batch.len];
                    let count = shard.take(self, batch.class, entries, None);
                    copy(&entries[entries.len() - count..], entries);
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
