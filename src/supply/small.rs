//! Small blocks: hits in a thread's bins, and the refills and flushes that follow a miss.

use super::obtain::{Reach, obtain};
use crate::cache::bin::{Bin, LAP, rarely};
use crate::cache::{Cache, Guarded, life, quota};
use crate::pages::{Arena, Run};
use crate::policy::bins::{
    LENDERS, Miss, OUTBOUND_SIZE_MAX, POOLED_BLOCKS, POOLED_SIZE_MIN, TRICKLE, TRICKLING,
    assured_capacity, flush_batch, is_pooled, may_pool, next_capacity, refill_batch,
    room_after_flush,
};
use crate::policy::class::Class;
use crate::process::helper_state::HELPER;
use crate::spans::{self, Batch, Block, Client, Shard, Shards, home};
use crate::sys::{stderr, sync};
use core::sync::atomic::Ordering::Relaxed;

/// A block, and whether it is known to hold zeroes.
pub type Found = (Block, bool);

/// Takes a block from this thread's bin.
///
/// # Safety
/// After `None`, the thread's next call to the heap is [`retreat`] for the same class.
#[inline(always)]
pub unsafe fn take(class: Class) -> Option<Block> {
    // SAFETY: the bin is this thread's, and the caller retreats.
    unsafe { life::current().bin(class).pop() }
}

/// The class to serve a block of `class` and `align` from: its own, unless that bin is empty and can
/// borrow. The block's tag then says what it is.
#[inline]
pub fn best_stocked(class: Class, align: usize) -> Class {
    let cache = life::current();
    let is_pooled = |class| is_pooled(class, cache.bin(class).capacity());
    // Each class above a size is a multiple of an eighth of it.
    if cache.bin(class).can_pop() || !is_pooled(class) || align > POOLED_SIZE_MIN / 8 {
        return class;
    }
    let mut larger = (1..LENDERS + 1).map_while(|step| Class::from_index(class.index() + step));
    larger.find(|&it| cache.bin(it).can_pop() && is_pooled(it)).unwrap_or(class)
}

/// Undoes a [`take`] that failed.
///
/// # Safety
/// That was this thread's last call to the heap, and for the same class.
#[inline]
pub unsafe fn retreat(class: Class) {
    if let Some(cache) = life::attached()
        && cache.bin(class).retreat()
    {
        cache.count_pops(class, LAP);
    }
}

/// Does for [`retreat`] when another class is to serve the call, which is then counted there.
///
/// # Safety
/// As for [`retreat`].
#[cfg(all(feature = "internal-capi", not(feature = "checked")))]
pub unsafe fn withdraw(class: Class) {
    if let Some(cache) = life::attached() {
        cache.bin(class).withdraw();
    }
}

/// A block that [`put`] has not taken.
pub enum Declined {
    Foreign(Block),
    NoRoom(Block),
}

/// Puts a block in this thread's bin, if it is of the thread's own `shard` and there is room.
///
/// # Safety
/// The block is of `class`.
#[inline(always)]
pub unsafe fn put(block: Block, class: Class, shard: u16) -> Result<(), Declined> {
    let cache = life::current();
    if shard != cache.owner.load(Relaxed) {
        rarely();
        return Err(Declined::Foreign(block));
    }
    // SAFETY: the bin is this thread's.
    unsafe { cache.bin(class).push(block) }.map_err(Declined::NoRoom)
}

/// Puts a block of another `shard` where it belongs in this thread's cache, if there is room.
///
/// # Safety
/// The block is of `class`.
#[inline(always)]
pub unsafe fn put_foreign(block: Block, class: Class, shard: u16) -> Result<(), Block> {
    let cache = life::current();
    // SAFETY: the cache is this thread's. Each arm has its own copy, with no test for the kind.
    unsafe {
        match destination(cache, shard, class) {
            Some((_, None)) if cache.is_outbound_heavy() => Err(block),
            Some((bin, None)) => push(cache, bin, None, block, class),
            Some((bin, Some(_))) => bin.push(block),
            None => Err(block),
        }
    }
}

/// The bin for a block of another shard, and that bin's class. Larger blocks share no cache lines, so those of
/// the same node are reused here. Those of another go home at once, and have no bin.
#[inline]
fn destination(cache: &Cache, owner: u16, class: Class) -> Option<(&Bin, Option<Class>)> {
    if class.size() <= OUTBOUND_SIZE_MAX {
        return Some((&cache.outbound, None));
    }
    let is_near = Shards::arena_of(owner) == Shards::arena_of(cache.owner.load(Relaxed));
    is_near.then(|| (cache.bin(class), Some(class)))
}

/// # Safety
/// The cache is this thread's, and `bin` and `kind` are the destination of the block of `class`.
#[inline]
unsafe fn push(
    cache: &Cache,
    bin: &Bin,
    kind: Option<Class>,
    block: Block,
    class: Class,
) -> Result<(), Block> {
    // SAFETY: as the caller promises.
    unsafe { bin.push(block) }.inspect(|()| {
        if kind.is_none() {
            cache.posted.add(class.size() as u64);
        }
    })
}

/// Allocates after a miss.
pub fn refill(class: Class) -> Option<Found> {
    let Some(cache) = life::for_allocating() else {
        return allocate_direct(Arena::current()?, Client::Uncached, class, Reach::Nearest);
    };
    let (bin, arena, shard) = (cache.bin(class), cache.arena()?, cache.shard()?);
    // SAFETY: the bin is this thread's.
    if let Some(block) = unsafe { bin.pop_again() } {
        return Some((block, false));
    }
    let is_empty = bin.len() == 0;
    cache.small_misses.add(is_empty.into());
    let attempt = |offered: Option<_>, is_first: bool| {
        // SAFETY: the cache is this thread's, and the bin is reopened under its lock. Blocks that are
        // collected go to the bins of their own classes.
        with_bin(cache, bin, |guarded| unsafe {
            if is_first && is_empty {
                adjust(cache, guarded, bin, Some(class), Miss::Empty);
            }
            bin.reopen();
            let keep = |block: Block| cache.bin(block.class()).push(block);
            if is_first && bin.len() == 0 {
                home::collect(shard, keep);
            }
            let fill = |batch: &mut Batch| fill(shard, class, batch, offered);
            match refill_batch(class, bin.capacity()) {
                _ if bin.len() > 0 => Some((bin.take()?, false)),
                0 | 1 => take_one(fill),
                count => {
                    bin.refill(count, fill);
                    Some((bin.take()?, false))
                }
            }
        })
    };
    // A search that finds no pages may still have freed a block.
    attempt(None, true)
        .or_else(|| attempt(obtain(arena, &spans::want(class), Reach::Nearest).ok(), false))
}

/// Fills `batch` from the spans of `shard`, and says whether the blocks are known to hold zeroes.
#[inline]
fn fill(shard: &Shard, class: Class, batch: &mut Batch, offered: Option<Run>) -> bool {
    let are_zero = shard.take(class, batch, offered);
    if batch.len() == 0 {
        Shards::fill_from_abandoned(shard, class, batch);
        return false;
    }
    are_zero
}

#[inline]
fn take_one(fill: impl FnOnce(&mut Batch) -> bool) -> Option<Found> {
    Batch::of_one(None, |mut batch| {
        let is_zero = fill(&mut batch);
        Some((batch.pop()?, is_zero))
    })
}

/// Runs `work` under the cache's lock, and tells the helper if its bins can then hold more.
#[inline]
fn with_bin<R>(cache: &Cache, bin: &Bin, work: impl FnOnce(&mut Guarded) -> R) -> R {
    let mut guarded = cache.lock.lock();
    let (before, was_open) = (cache.share.bytes(), bin.is_open());
    let result = work(&mut guarded);
    let more = cache.share.bytes().saturating_sub(before);
    drop(guarded);
    if more > 0 || !was_open {
        HELPER.note_free(more);
    }
    result
}

/// Gives a bin that has missed the capacity that it is due, and all of that as room.
///
/// # Safety
/// The cache is this thread's, and has `guarded` and the bin.
#[inline]
unsafe fn adjust(cache: &Cache, guarded: &mut Guarded, bin: &Bin, kind: Option<Class>, miss: Miss) {
    let (before, is_sweepable) = (bin.capacity(), !sync::heavy_fence_refused());
    let was_pooled = kind.is_some_and(|class| is_pooled(class, before));
    let is_restless = was_pooled || (miss == Miss::Empty && bin.take_overflow());
    let present = if was_pooled { 0 } else { before };
    let wanted = next_capacity(kind, present, miss, is_sweepable).max(present);
    let held = || cache.shard().map_or(usize::MAX, |shard| shard.sums().held);
    let capacity = match kind {
        Some(class) if is_restless && is_sweepable && may_pool(class, held()) => POOLED_BLOCKS,
        Some(_) if cache.share.allows(Cache::weight(kind, wanted - present)) => wanted,
        Some(class) => {
            let kept = if cache.share.allows(0) { present } else { present / 2 };
            kept.max(assured_capacity(class, quota::heap_per_thread())).min(wanted)
        }
        None => wanted,
    };
    if capacity != before {
        // SAFETY: as the caller promises.
        unsafe { cache.resize(guarded, bin, kind, capacity) };
    }
    bin.set_room(capacity);
}

/// Frees after [`put`] and [`put_foreign`] have failed.
pub fn flush(block: Block) {
    let (class, shard) = block.class_and_shard();
    let Some(cache) = life::for_freeing() else { return free_direct(block) };
    let own = (shard == cache.owner.load(Relaxed)).then(|| (cache.bin(class), Some(class)));
    let Some((bin, kind)) = own.or_else(|| destination(cache, shard, class)) else {
        return free_direct(block);
    };
    // SAFETY: the cache is this thread's, and the bin is reopened under its lock.
    let kept = with_bin(cache, bin, |guarded| unsafe {
        let is_heavy = kind.is_none() && cache.is_outbound_heavy();
        if bin.len() >= bin.capacity() && !is_heavy {
            adjust(cache, guarded, bin, kind, Miss::Full);
        }
        bin.reopen();
        if bin.is_repeat(&block) {
            stderr::double_free(block.address());
        }
        let (len, from) = (bin.len(), cache.arena());
        let is_full = is_heavy || len >= bin.room();
        let is_flooded = is_full && bin.note_overflow();
        if is_full && len > 0 {
            if kind.is_none() {
                cache.delivered.add(cache.outbound_bytes() as u64);
                bin.shed(len, |batch| home::post(batch, from));
            } else if is_flooded && TRICKLING.contains(&len) && len < bin.room() + TRICKLE {
                bin.skim(TRICKLE, |batch| _ = home::send(batch, from));
            } else {
                bin.set_room(room_after_flush(len));
                let kept = (len - flush_batch(len)).min(bin.room() / 2);
                bin.shed(len - kept, |batch| _ = home::send(batch, from));
            }
        }
        push(cache, bin, kind, block, class)
    });
    kept.unwrap_or_else(free_direct);
}

/// Allocates one block without a cache.
pub fn allocate_direct(
    arena: &'static Arena,
    client: Client,
    class: Class,
    reach: Reach,
) -> Option<Found> {
    let shard = Shards::of(arena)?.serving(client)?;
    let attempt = |offered| take_one(|batch| shard.take(class, batch, offered));
    // A search that finds no pages may still have freed a block.
    attempt(None).or_else(|| attempt(obtain(arena, &spans::want(class), reach).ok()))
}

/// Frees one block without a cache.
pub fn free_direct(block: Block) {
    home::send_one(block, Arena::current());
}
