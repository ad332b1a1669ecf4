//! A thread's cache. It lives in the heap's own memory, where other threads can reach it.

use super::bin::Bin;
use super::countdown::Countdown;
use super::quota::{Share, Weight};
use super::slots::Slots;
use super::stacks::{FIRST_ENTRIES, Stacks};
use crate::pages::{Arena, Run};
use crate::policy::bins::{OUTBOUND_SIZE, is_stretched};
use crate::policy::class::Class;
use crate::process::permanent::Link;
use crate::process::placement::Wishes;
use crate::spans::{Shard, home};
use crate::sys::lock::Lock;
use crate::sys::sync;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU16, AtomicU32, AtomicU64, AtomicUsize};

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

/// What a cache's lock guards, besides the bins apart from the owner's pops and pushes.
pub struct Guarded {
    stacks: Stacks,
    /// When a sweeper last closed a bin, by the sweepers' own count.
    pub(super) closed_at: u64,
}

/// All zeroes is a cache that nobody uses.
#[repr(C)]
pub struct Cache {
    bins: [Bin; Class::COUNT],
    /// Blocks of other shards, of any class, on their way home.
    pub outbound: Bin,
    /// The number of its shard, to compare with a block's tag.
    pub owner: AtomicU16,
    /// The thread's arena depends on its CPU.
    pub roams: AtomicBool,
    /// Bytes that have entered and left `outbound`.
    pub posted: Count,
    pub delivered: Count,
    pub(super) arena: Link<Arena>,
    pub slots: Slots,
    pub(super) shard: Link<Shard>,
    /// The most pages that the thread's latest growing block has reached, and the two before it.
    pub grown_to: [AtomicUsize; 3],
    pub wishes: Wishes,
    /// Pops that its bins no longer count.
    past_pops: Count,
    /// The bytes of those, and of its threads' larger blocks.
    pub bytes_given: Count,
    pub small_misses: Count,
    pub chunk_hits: Count,
    pub chunk_misses: Count,
    pub lock: Lock<Guarded>,
    pub share: Share,
    /// Its thread, as locks name it.
    pub(super) thread: AtomicU32,
    /// The kernel's numbers for its process and its thread, in the two halves, or zero if it has none.
    pub(super) task: AtomicU64,
    pub(super) next: Link<Cache>,
    pub(super) next_vacant: Link<Cache>,
    /// It gets them at its first miss while the heap samples.
    pub(super) countdowns: Link<[Countdown; Class::COUNT]>,
    first_stacks: [sync::AtomicUsize; FIRST_ENTRIES],
}

impl Cache {
    #[inline(always)]
    pub fn bin(&self, class: Class) -> &Bin {
        // SAFETY: a class's index is less than the number of classes.
        unsafe { self.bins.get_unchecked(class.index()) }
    }

    /// Every bin with the class of its blocks, which is `None` for the outbound bin.
    pub(super) fn all_bins(&self) -> impl Iterator<Item = (&Bin, Option<Class>)> {
        self.bins.iter().zip(Class::all().map(Some)).chain([(&self.outbound, None)])
    }

    /// The bins that have been closed, and still have blocks or capacity to give up.
    pub(super) fn closed_bins(&self) -> impl Iterator<Item = (&Bin, Option<Class>)> {
        self.all_bins().filter(|(bin, _)| !bin.is_open() && bin.len() + bin.capacity() > 0)
    }

    /// The arena that the cache draws on, or last drew on.
    #[inline]
    pub fn arena(&self) -> Option<&'static Arena> {
        self.arena.get()
    }

    #[inline]
    pub fn shard(&self) -> Option<&'static Shard> {
        self.shard.get()
    }

    pub fn bytes_in(&self, bin: &Bin, class: Option<Class>) -> usize {
        class.map_or_else(|| self.outbound_bytes(), |class| bin.len() * class.size())
    }

    #[inline]
    pub fn outbound_bytes(&self) -> usize {
        self.posted.get().saturating_sub(self.delivered.get()) as usize
    }

    /// Whether the outbound bin has all the bytes that it is taken to weigh, or a block of `class` has more.
    /// So it holds less than twice its weight in the quota. Only the owner calls this.
    #[inline]
    pub fn is_too_heavy_to_post(&self, class: Class) -> bool {
        let weight = Self::weight(None, self.outbound.capacity());
        self.posted.get().wrapping_sub(self.delivered.get()) >= weight as u64
            || class.size() > weight
    }

    /// The bytes of the free blocks that it holds.
    pub fn bytes(&self) -> usize {
        self.all_bins().map(|(bin, class)| self.bytes_in(bin, class)).sum::<usize>()
            + self.slots.bytes()
    }

    /// Takes over the count of so many pops from the bin of `class`. It wraps, and so may be negative.
    #[inline]
    pub fn count_pops(&self, class: Class, pops: u64) {
        self.past_pops.add(pops);
        self.bytes_given.add(pops.wrapping_mul(class.size() as u64));
    }

    /// The bytes that all its threads have allocated.
    pub fn allocated(&self) -> u64 {
        let popped = Class::all().map(|class| self.bin(class).pops() * class.size() as u64);
        self.bytes_given.get().wrapping_add(popped.sum())
    }

    /// Its threads' calls for small blocks, the misses among them, and their chunks' hits and misses.
    pub fn tally(&self) -> [i64; 4] {
        let calls = self.past_pops.get().wrapping_add(self.bins.iter().map(Bin::pops).sum());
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

    /// What a capacity of so many blocks takes from the quota.
    #[inline]
    pub fn weight(class: Option<Class>, blocks: usize) -> usize {
        blocks * class.map_or(OUTBOUND_SIZE, Class::size)
    }

    /// Changes the capacity of one of its bins, as far as there is memory for the stack.
    ///
    /// # Safety
    /// `guarded` is this cache's. The caller is the owner, unless the capacity falls.
    pub unsafe fn resize(
        &self,
        guarded: &mut Guarded,
        bin: &Bin,
        class: Option<Class>,
        capacity: usize,
    ) {
        if capacity > bin.stack_len() {
            let all = self.bins.iter().chain([&self.outbound]);
            // SAFETY: as the caller promises.
            unsafe { guarded.stacks.lengthen(&self.first_stacks, all, bin, capacity) };
        }
        let weigh = |blocks| {
            let is_exempt = class.is_some_and(|class| is_stretched(class, blocks));
            let bytes = Self::weight(class, blocks);
            Weight { bytes, exempt: if is_exempt { bytes } else { 0 } }
        };
        self.share.change(weigh(bin.capacity()), weigh(bin.set_capacity(capacity)));
    }

    /// Frees the blocks of every closed bin, and returns their capacity to the quota.
    ///
    /// # Safety
    /// `guarded` is this cache's. The caller is the owner, or has run a heavy fence since any other
    /// thread closed a bin.
    pub(super) unsafe fn empty_closed_bins(&self, guarded: &mut Guarded) {
        for (bin, class) in self.closed_bins() {
            // SAFETY: as the caller promises.
            unsafe {
                let bytes = home::send(bin.sweep(), self.arena());
                self.delivered.add(class.map_or(bytes as u64, |_| 0));
                self.resize(guarded, bin, class, 0);
            }
        }
    }

    /// Frees every chunk. Any thread may call this.
    pub fn release_chunks(&self) {
        self.slots.drain().for_each(Run::release);
    }

    /// Frees all that it holds, but for its own blocks of up to `size` bytes. If that is none, its
    /// stacks go too.
    ///
    /// # Safety
    /// The caller is the owner, or the owner has ended.
    pub unsafe fn empty_above(&self, size: usize) {
        self.slots.close();
        self.release_chunks();
        let mut guarded = self.lock.lock();
        let emptied =
            self.all_bins().filter(|(_, class)| class.is_none_or(|class| class.size() > size));
        emptied.for_each(|(bin, _)| bin.close());
        // SAFETY: as the caller promises, and no bin is left out if the stacks go.
        unsafe {
            self.empty_closed_bins(&mut guarded);
            if size == 0 {
                guarded.stacks.reset(self.all_bins().map(|(bin, _)| bin));
            }
        }
    }
}
