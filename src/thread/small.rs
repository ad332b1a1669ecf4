//! Small blocks: hits in a thread's bins, and the refills and flushes that follow a miss.

use crate::node::arena::Want;
use crate::node::desk::announce_idle_memory;
use crate::node::region::{Region, Tag};
use crate::node::shard::{self, Client, Shard};
use crate::node::{Arena, tray};
use crate::policy::bins::{
    Miss, OUTBOUND_BLOCKS, OUTBOUND_SIZE_MAX, flush_batch, next_capacity, refill_batch,
    room_after_flush,
};
use crate::policy::class::Class;
use crate::sys::{memory, sync};
use crate::thread::bin::Bin;
use crate::thread::cache::Cache;
use crate::thread::supply::{self, Reach};
use core::alloc::Layout;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Takes a block from this thread's bin.
///
/// # Safety
/// After `None`, the thread's next call to the heap is [`retreat`] for the same class.
#[inline(always)]
pub unsafe fn take(class: Class) -> Option<usize> {
    // SAFETY: the bin is this thread's, and the caller retreats.
    unsafe { Cache::current().bin(class).pop() }
}

/// Undoes a [`take`] that failed.
///
/// # Safety
/// That was this thread's last call to the heap, and for the same class.
#[inline]
pub unsafe fn retreat(class: Class) {
    if let Some(cache) = Cache::attached() {
        cache.laps.add(cache.bin(class).retreat().into());
    }
}

/// Does for [`retreat`] when another class is to serve the call, which is then counted there.
///
/// # Safety
/// As for [`retreat`].
#[cfg(all(feature = "internal-capi", not(feature = "checked")))]
pub unsafe fn withdraw(class: Class) {
    if let Some(cache) = Cache::attached() {
        cache.bin(class).withdraw();
    }
}

/// Puts a block of this thread's own shard in its bin, if there is room.
///
/// # Safety
/// The block is of `class`, in use, and the caller's to free.
#[inline(always)]
pub unsafe fn put(block: usize, class: Class) -> bool {
    let cache = Cache::current();
    // SAFETY: the block is in a span, and the bin is this thread's.
    unsafe {
        Tag::of(block).owner.load(Relaxed) == cache.owner.load(Relaxed)
            && cache.bin(class).push(block)
    }
}

/// Puts another shard's block where it belongs in this thread's cache, if there is room.
///
/// # Safety
/// As for [`put`].
#[inline]
pub unsafe fn put_foreign(block: usize, class: Class) -> bool {
    let cache = Cache::current();
    // SAFETY: the caller's promise holds.
    unsafe {
        cache
            .destination(block, class)
            .is_some_and(|(bin, kind)| cache.push(bin, kind, block, class))
    }
}

/// Allocates after a miss.
pub fn refill(class: Class) -> Option<usize> {
    match Cache::for_allocating().filter(|cache| cache.prepare_refill(class)) {
        Some(cache) => cache.refill(class),
        None => allocate_direct(Arena::current()?, Client::Direct, class, Reach::Nearest),
    }
}

/// Frees after [`put`] and [`put_foreign`] have failed.
///
/// # Safety
/// As for [`put`].
pub unsafe fn flush(block: usize, class: Class) {
    // SAFETY: the caller's promise holds, and the cache is this thread's.
    unsafe {
        if !Cache::for_freeing().is_some_and(|cache| cache.flush(block, class)) {
            free_direct(block);
        }
    }
}

/// Allocates one block without a cache.
pub fn allocate_direct(
    arena: &'static Arena,
    client: Client,
    class: Class,
    reach: Reach,
) -> Option<usize> {
    let (shard, entry) = (arena.shard_for(client)?, [AtomicUsize::new(0)]);
    if shard.take(arena, class, &entry, None) == 0 {
        // A search that finds no pages may still have freed a block.
        let run = supply::obtain(arena, Want::span(class), reach).ok();
        shard.take(arena, class, &entry, run);
    }
    Some(entry[0].load(Relaxed)).filter(|&block| block != 0)
}

/// Frees one block without a cache.
///
/// # Safety
/// The block is small, in use, and the caller's to free.
pub unsafe fn free_direct(block: usize) {
    // SAFETY: the caller's promise holds, so the block is in a region.
    unsafe {
        let from = Arena::current().unwrap_or(Region::of(block).arena);
        shard::send_home(&[AtomicUsize::new(block)], from);
    }
}

/// Frees the `surplus` of a bin of `class`. A dedicated helper gets as much of it as its trays hold.
///
/// # Safety
/// The blocks are the caller's to free, and leave a bin of a cache that draws on `shard`.
#[inline]
unsafe fn shed(mut surplus: &[AtomicUsize], class: Class, shard: &Shard, arena: &Arena) {
    // Only the bins of smaller blocks hold none but the shard's own.
    if let Some(trays) = shard.served_trays(arena).filter(|_| class.size() <= OUTBOUND_SIZE_MAX) {
        for batch in surplus.chunks(OUTBOUND_BLOCKS) {
            // SAFETY: as the caller promises.
            if !unsafe { trays.hand_over(batch, batch.len() * class.size(), arena) } {
                break;
            }
            surplus = &surplus[batch.len()..];
        }
    }
    // SAFETY: as the caller promises, and no tray has taken these.
    unsafe { shard::send_home(surplus, arena) };
}

/// Empties this thread's cache and frees its stacks, since one small block keeps a whole hugetlb
/// page. Not for use within an allocation, which may be counting on a stack.
pub fn free_own_stacks() {
    let Some(cache) = Cache::attached() else { return };
    Cache::empty_own();
    let (stacks, mut count) = ([const { AtomicUsize::new(0) }; Class::COUNT + 1], 0);
    let _guard = cache.lock.lock();
    // SAFETY: this thread is the owner and holds the lock. The bins are still empty, since only
    // their owner fills them. Each stack was a block of its own.
    unsafe {
        for (bin, _) in cache.all_bins().filter(|(bin, _)| bin.capacity() > 0) {
            stacks[count].store(bin.stack().as_ptr().addr(), Relaxed);
            count += 1;
            bin.replace_stack(&[]);
        }
        cache.arena().map(|arena| shard::send_home(&stacks[..count], arena));
    }
}

/// These are called by the cache's own thread only.
impl Cache {
    /// The bin for a freed block, and that bin's class. Larger blocks share no cache lines, so those
    /// of the same node are reused here. Those of another go home at once, and have no bin.
    ///
    /// # Safety
    /// The block is in a span.
    #[inline]
    unsafe fn destination(&self, block: usize, class: Class) -> Option<(&Bin, Option<Class>)> {
        // SAFETY: as the caller promises.
        let (owner, ours) =
            (unsafe { Tag::of(block) }.owner.load(Relaxed), self.owner.load(Relaxed));
        if owner != ours && class.size() <= OUTBOUND_SIZE_MAX {
            return Some((&self.outbound, None));
        }
        Shard::same_arena(owner, ours).then(|| (self.bin(class), Some(class)))
    }

    /// # Safety
    /// The block is the caller's to free, and `bin` and `kind` are its destination.
    #[inline]
    unsafe fn push(&self, bin: &Bin, kind: Option<Class>, block: usize, class: Class) -> bool {
        // SAFETY: the bin is this thread's.
        let pushed = unsafe { bin.push(block) };
        if pushed && kind.is_none() {
            self.posted.add(class.size() as u64);
        }
        pushed
    }

    /// Counts a miss, and says whether the bin has a stack to refill.
    #[inline]
    fn prepare_refill(&self, class: Class) -> bool {
        let bin = self.bin(class);
        if bin.len() > 0 {
            return true;
        }
        self.small_misses.add(1);
        self.enlarge(bin, Some(class), Miss::Empty)
    }

    fn refill(&self, class: Class) -> Option<usize> {
        let (bin, arena, shard) = (self.bin(class), self.arena()?, self.shard.get()?);
        let (mut offered, mut has_searched) = (None, false);
        loop {
            let guard = self.lock.lock();
            let was_open = bin.is_open();
            if bin.len() == 0 {
                bin.set_room(bin.capacity());
            }
            // SAFETY: this thread is the owner and holds the lock.
            let (_, stack) = unsafe { (bin.reopen(), bin.stack()) };
            // SAFETY: the bins are this thread's, and the blocks are free and of its shard.
            let keep = |block: usize, class: Class| unsafe { self.bin(class).push(block) };
            while !has_searched && bin.len() == 0 && shard.unpack(arena, keep) {}
            let mut blocks = 0..bin.len();
            if blocks.is_empty() {
                let entries = &stack[..refill_batch(class, stack.len())];
                let trays = shard.served_trays(arena).filter(|_| !has_searched);
                let count = match trays.map_or(0, |trays| trays.collect(class, entries, arena)) {
                    0 => shard.take(arena, class, entries, offered.take()),
                    prepared => prepared,
                };
                blocks = entries.len() - count..entries.len();
            }
            let block = blocks.next_back().map(|newest| stack[newest].load(Relaxed));
            // SAFETY: as above, and the entries hold free blocks.
            unsafe { bin.keep(blocks) };
            drop(guard);
            if !was_open {
                announce_idle_memory();
            }
            if block.is_some() || has_searched {
                return block;
            }
            // A search that finds no pages may still have freed a block.
            (offered, has_searched) =
                (supply::obtain(arena, Want::span(class), Reach::Nearest).ok(), true);
        }
    }

    /// Makes room for `block` and keeps it, unless it has no bin or the bin can get no stack.
    ///
    /// # Safety
    /// As for [`put`].
    unsafe fn flush(&self, block: usize, class: Class) -> bool {
        // SAFETY: the block is in a span.
        let Some((bin, kind)) = (unsafe { self.destination(block, class) }) else {
            return false;
        };
        let Some((arena, shard)) = self.arena().zip(self.shard.get()) else {
            return false;
        };
        if bin.len() == bin.capacity() && !self.enlarge(bin, kind, Miss::Full) {
            return false;
        }
        let guard = self.lock.lock();
        let was_open = bin.is_open();
        // SAFETY: this thread is the owner and holds the lock. Blocks that leave the bin are free.
        let pushed = unsafe {
            let (len, stack) = (bin.reopen(), bin.stack());
            if len == bin.room() {
                let oldest = &stack[..kind.map_or(len, |_| flush_batch(len))];
                if kind.is_none() {
                    self.delivered.add(self.bytes_in(bin, None) as u64);
                    tray::post_home(oldest, arena);
                } else {
                    shed(oldest, class, shard, arena);
                }
                bin.set_room(room_after_flush(len));
                bin.keep(oldest.len()..len);
            }
            self.push(bin, kind, block, class)
        };
        drop(guard);
        if !was_open {
            announce_idle_memory();
        }
        pushed
    }

    /// Gives a bin that has missed a larger stack, if it is due one. Says whether it has any.
    #[inline]
    fn enlarge(&self, bin: &Bin, kind: Option<Class>, miss: Miss) -> bool {
        let capacity = next_capacity(kind, bin.capacity(), miss, !sync::heavy_fence_refused());
        if capacity > bin.capacity() {
            self.restack(bin, capacity);
        }
        bin.capacity() > 0
    }

    #[cold]
    fn restack(&self, bin: &Bin, capacity: usize) -> Option<()> {
        // A stack has its cache lines to itself.
        let class = Class::of(Layout::array::<usize>(capacity).ok()?.align_to(64).ok()?)?;
        let arena = self.arena()?;
        let new = allocate_direct(arena, Client::Heap, class, Reach::Easy)?;
        let guard = self.lock.lock();
        // SAFETY: this thread is the owner and holds the lock. The new block is ours, is large
        // enough, and holds integers, as all mapped memory does. The old one was made likewise.
        unsafe {
            let old = bin
                .stack()
                .first()
                .map(|entry| AtomicUsize::new(core::ptr::from_ref(entry).addr()));
            bin.replace_stack(core::slice::from_raw_parts(memory::pointer(new), capacity));
            drop(guard);
            shard::send_home(old.as_slice(), arena);
        }
        announce_idle_memory();
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::heap;
    use crate::options::{Config, Helper};
    use crate::sys::ids::CpuSet;
    use crate::sys::{numa, thread};

    /// The test plays a dedicated helper that is slow to come.
    #[test]
    fn a_bin_of_any_capacity_leaves_its_surplus_to_a_dedicated_helper() {
        const CONFIG: &Config = &Config::new().helper(Helper::Off);
        // A thread that moved to another node would empty its bins.
        let cpu = numa::current_cpu().unwrap_or(0).to_string();
        _ = thread::set_affinity(&CpuSet::parse(&cpu).unwrap());
        for size in [16, 64, 200, 1024] {
            let layout = Layout::from_size_align(size, 8).unwrap();
            let class = Class::of(layout).unwrap();
            let most = next_capacity(Some(class), usize::MAX / 2, Miss::Full, true);
            // There are some to spare, since a block that a profile has sampled enters no bin.
            let mut blocks: Vec<_> =
                (0..most + 16).map(|_| heap::allocate(layout, CONFIG)).collect();
            if sync::heavy_fence_refused() {
                return eprintln!("skipped: without membarrier, bins stay small");
            }
            let cache = Cache::attached().unwrap();
            let (arena, bin) = (cache.arena().unwrap(), cache.bin(class));
            // SAFETY: each block is freed once, with its layout.
            let mut free_one = || unsafe { heap::free(blocks.pop().unwrap(), layout) };
            while bin.len() < most {
                free_one();
            }
            arena.run_errands();
            arena.desk.takes_errands.store(true, Relaxed);
            while bin.len() == most {
                free_one();
            }
            arena.desk.takes_errands.store(false, Relaxed);
            assert_eq!(arena.bytes_on_trays(), flush_batch(most) * class.size(), "size {size}");
            assert!(arena.run_errands() && arena.bytes_on_trays() == 0);
        }
    }
}
