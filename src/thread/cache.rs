//! A thread's cache. It lives in the heap's own memory, where other threads can reach it.

use crate::node::permanent::Link;
use crate::node::shard::{self, Shard};
use crate::node::{Arena, Run};
use crate::policy::class::Class;
use crate::policy::units::{CHUNK_MAX, PAGE, Pages};
use crate::sys::lock::Lock;
use crate::thread::bin::{Bin, LAP};
use crate::thread::local;
use crate::thread::slots::{Chunk, LENGTH_BITS, Slots};
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU16, AtomicU64, AtomicUsize};

const _: () = assert!(CHUNK_MAX / PAGE <= LENGTH_BITS && LENGTH_BITS < PAGE);

/// A count with one writer at a time, which so needs no atomic addition.
pub struct Count(AtomicU64);

impl Count {
    #[inline]
    pub fn add(&self, amount: u64) {
        self.0.store(self.get().wrapping_add(amount), Relaxed);
    }

    #[inline]
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// All zeroes is a cache that nobody uses.
#[repr(C)]
pub struct Cache {
    pub(super) bins: [Bin; Class::COUNT],
    /// Blocks of other shards, of any class, on their way home.
    pub(super) outbound: Bin,
    /// The number of its shard, to compare with a block's tag.
    pub(super) owner: AtomicU16,
    /// The thread's arena depends on its CPU.
    pub(super) roams: AtomicBool,
    /// Bytes that have entered and left `outbound`.
    pub(super) posted: Count,
    pub(super) delivered: Count,
    pub(super) arena: Link<Arena>,
    pub(super) slots: Slots,
    pub(super) shard: Link<Shard>,
    /// The most pages that the thread's latest growing block has reached, and the two before it.
    pub(super) grown_to: [AtomicUsize; 3],
    pub(super) laps: Count,
    pub small_misses: Count,
    pub chunk_hits: Count,
    pub chunk_misses: Count,
    /// Guards the bins, apart from the owner's pops and pushes.
    pub(super) lock: Lock<()>,
    pub(super) next: Link<Cache>,
    pub(super) next_vacant: Link<Cache>,
    #[cfg(feature = "profile")]
    pub sampling: super::sampling::Sampling,
}

impl Cache {
    /// This thread's cache, or one that always misses.
    #[inline(always)]
    pub(super) fn current() -> &'static Self {
        local::cache()
    }

    /// This thread's cache, if it has one.
    #[inline]
    pub(super) fn attached() -> Option<&'static Self> {
        Some(Self::current()).filter(|cache| !core::ptr::eq(*cache, &local::NO_CACHE))
    }

    #[inline(always)]
    pub(super) fn bin(&self, class: Class) -> &Bin {
        // SAFETY: a class's index is less than the number of classes.
        unsafe { self.bins.get_unchecked(class.index()) }
    }

    /// Every bin with the class of its blocks, which is `None` for the outbound bin.
    pub(super) fn all_bins(&self) -> impl Iterator<Item = (&Bin, Option<Class>)> {
        self.bins.iter().zip(Class::all().map(Some)).chain([(&self.outbound, None)])
    }

    /// The arena that the cache draws on, or last drew on.
    #[inline]
    pub fn arena(&self) -> Option<&'static Arena> {
        self.arena.get()
    }

    pub(super) fn bytes_in(&self, bin: &Bin, class: Option<Class>) -> usize {
        match class {
            Some(class) => bin.len() * class.size(),
            None => self.posted.get().saturating_sub(self.delivered.get()) as usize,
        }
    }

    /// The bytes of the free blocks that it holds.
    pub fn bytes(&self) -> usize {
        let small: usize = self.all_bins().map(|(bin, class)| self.bytes_in(bin, class)).sum();
        small + self.slots.pages() * PAGE
    }

    /// Its threads' calls for small blocks, the misses among them, and their chunks' hits and misses.
    pub fn tally(&self) -> [i64; 4] {
        let calls = self.laps.get() * LAP + self.bins.iter().map(Bin::pops).sum::<u64>();
        #[cfg(feature = "profile")]
        let calls = calls.wrapping_sub(self.sampling.skipped.get());
        [calls, self.small_misses.get(), self.chunk_hits.get(), self.chunk_misses.get()]
            .map(|count| count as i64)
    }

    /// Draws on `arena` from now on. What it has counted so far stays with the one before.
    pub(super) fn move_to(&self, arena: &'static Arena) {
        if let Some(before) = self.arena().filter(|before| !core::ptr::eq(*before, arena)) {
            for (index, count) in self.tally().into_iter().enumerate() {
                before.counters.left_behind[index].fetch_add(count, Relaxed);
                arena.counters.left_behind[index].fetch_sub(count, Relaxed);
            }
        }
        self.arena.set(arena);
    }

    /// Frees the blocks of every closed bin.
    ///
    /// # Safety
    /// The caller is the owner, or has run a heavy fence since any other thread closed a bin.
    pub(super) unsafe fn sweep_closed_bins(&self) {
        let _guard = self.lock.lock();
        let Some(arena) = self.arena() else { return };
        for (bin, class) in self.all_bins().filter(|(bin, _)| bin.len() > 0) {
            // SAFETY: we hold the lock, and what a bin gives up is ours to free.
            let bytes = unsafe { shard::send_home(bin.sweep(), arena) };
            if class.is_none() {
                self.delivered.add(bytes as u64);
            }
        }
    }

    /// Frees every chunk, and says whether there was any. Any thread may call this.
    pub(super) fn release_chunks(&self) -> bool {
        self.slots.drain().map(|chunk| run_of(chunk).release()).count() > 0
    }

    /// Frees all that this thread's cache holds.
    pub(super) fn empty_own() {
        Self::empty_own_above(0);
    }

    /// Frees all that this thread's cache holds, but for its own blocks of up to `size` bytes.
    pub(super) fn empty_own_above(size: usize) {
        let Some(cache) = Self::attached() else { return };
        cache.slots.close();
        cache.release_chunks();
        let guard = cache.lock.lock();
        let emptied =
            cache.all_bins().filter(|(_, class)| class.is_none_or(|class| class.size() > size));
        emptied.for_each(|(bin, _)| bin.close());
        drop(guard);
        // SAFETY: this thread is the owner.
        unsafe { cache.sweep_closed_bins() };
    }
}

/// The run of a chunk that has just been taken out of a slot.
pub(super) fn run_of(chunk: Chunk) -> Run {
    // SAFETY: slots hold only runs, and give each up once.
    unsafe { Run::from_parts(chunk.address(), Pages(chunk.pages())) }
}
