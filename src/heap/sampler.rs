//! Keeps the stacks of sampled blocks while they live, for `profile`.
//!
//! A sampled small block comes from a shard that no thread owns. Freeing it so leaves the fast path
//! as any other shard's block does, and only then is it recognised. Every other block is looked for
//! when it is freed, behind a filter that spares most of them the lock.

use crate::cache::{life, sampling};
use crate::policy::class::Class;
use crate::policy::units::MIB;
use crate::spans::{Block, Client};
use crate::supply::{Reach, small};
use crate::sys::lock::{Hold, Lock};
use crate::sys::memory::pointer;
use crate::sys::table::{Table, Zeroable};
use core::cell::Cell;
use core::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};

/// The innermost frames that are kept. An unoptimised build spends twenty on reaching the heap.
const DEPTH: usize = 64;

/// Enough that threads rarely meet, and that a profile holds each one's lock only briefly.
const SHELVES: usize = 64;

/// With 32 GiB live at the default interval, a third of these are still zero.
const FILTER_BITS: u32 = 14;

/// Taking a stack costs microseconds, a small share of the time to write this much.
static INTERVAL: AtomicUsize = AtomicUsize::new(2 * MIB);

/// The bytes that are allocated for each sample.
pub fn interval() -> usize {
    INTERVAL.load(Relaxed)
}

pub fn set_interval(bytes: usize) {
    INTERVAL.store(bytes, Relaxed);
}

#[derive(Clone, Copy)]
pub struct Sample {
    pub size: usize,
    /// How many bytes it stands for.
    pub weight: usize,
    depth: usize,
    addresses: [usize; DEPTH],
}

// SAFETY: it is made of integers.
unsafe impl Zeroable for Sample {}

impl Sample {
    /// Return addresses, innermost first.
    pub fn stack(&self) -> &[usize] {
        &self.addresses[..self.depth]
    }
}

#[repr(align(128))]
struct Shelf(Lock<Table<Sample>>);

// SAFETY: all zeroes is an open lock around an empty table.
static SAMPLES: [Shelf; SHELVES] = unsafe { core::mem::zeroed() };

/// How many samples have each hash. A block is counted before the program gets it, so whoever frees
/// it cannot read zero.
static FILTER: [AtomicU32; 1 << FILTER_BITS] = [const { AtomicU32::new(0) }; 1 << FILTER_BITS];

#[inline]
fn place_of(block: usize) -> (&'static AtomicU32, &'static Shelf) {
    let hash = block.wrapping_mul(0xd6e8_feb8_6659_fd93) >> (usize::BITS - FILTER_BITS);
    (&FILTER[hash], &SAMPLES[hash % SHELVES])
}

/// Held while a profile looks up symbols, so that no child inherits the symboliser's own lock closed.
/// Its holder allocates, so `fork` takes it before any other.
pub static SYMBOLS: Lock<()> = Lock::new(());

pub fn each_lock(visit: &mut dyn FnMut(&'static dyn Hold)) {
    visit(&SYMBOLS);
    SAMPLES.iter().for_each(|shelf| visit(&shelf.0));
}

thread_local!(static IS_PAUSED: Cell<bool> = const { Cell::new(false) });

/// While it lives, nothing that this thread allocates is sampled.
pub struct Pause(());

impl Pause {
    /// `None` if the thread is paused already.
    pub fn new() -> Option<Self> {
        if IS_PAUSED.replace(true) { None } else { Some(Self(())) }
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        IS_PAUSED.set(false);
    }
}

/// Takes the stack for a new block.
#[cold]
#[inline(never)]
fn record(block: usize, size: usize, weight: usize) {
    // The unwinder may call `malloc`, which may be this heap.
    let Some(_pause) = Pause::new() else { return };
    let mut sample = Sample { size, weight, depth: 0, addresses: [0; DEPTH] };
    let note = |frame: &backtrace::Frame| {
        sample.addresses[sample.depth] = frame.ip().addr();
        sample.depth += usize::from(!frame.ip().is_null());
        sample.depth < DEPTH
    };
    // SAFETY: on Linux this is `_Unwind_Backtrace`, which any number of threads may call at once.
    unsafe { backtrace::trace_unsynchronized(note) };
    keep(block, &sample);
}

/// If there is no memory for the sample, the profile goes without.
fn keep(block: usize, sample: &Sample) {
    let (count, shelf) = place_of(block);
    let mut table = shelf.0.lock();
    // The C library frees large blocks without telling us.
    if let Some(stale) = table.get(block) {
        *stale = *sample;
    } else if table.insert(block, *sample).is_some() {
        count.fetch_add(1, Relaxed);
    }
}

#[inline]
fn remove(block: usize) -> Option<Sample> {
    let (count, shelf) = place_of(block);
    if count.load(Relaxed) == 0 {
        return None;
    }
    let sample = shelf.0.lock().remove(block);
    sample.inspect(|_| _ = count.fetch_sub(1, Relaxed))
}

/// Runs the `refill` that follows a miss, and samples the block if its turn has come. A block
/// that takes its place is passed to `note_zero` if it is known to hold zeroes.
#[inline(always)]
pub fn after_miss(
    class: Class,
    note_zero: impl Fn(usize),
    refill: impl FnOnce() -> *mut u8,
) -> *mut u8 {
    #[cold]
    #[inline(never)]
    fn exchange(ordinary: usize, class: Class, weight: usize) -> Option<(usize, bool)> {
        let arena = life::arena()?;
        let (block, is_zero) =
            small::allocate_direct(arena, Client::Sampler, class, Reach::Nearest)?;
        let block = block.into_address();
        // SAFETY: that block is new, and the program gets this one in its place.
        unsafe {
            small::put(Block::from_address(ordinary), class)
                .unwrap_or_else(|it| small::flush(it, class))
        };
        record(block, class.size(), weight);
        Some((block, is_zero))
    }

    let weight = match life::attached() {
        Some(cache) => cache.sampling.weigh_miss(cache.bin(class), class, interval()),
        None => sampling::weigh(class.size(), interval()),
    };
    let block = refill();
    if weight == 0 || block.is_null() {
        return block;
    }
    let Some((sampled, is_zero)) = exchange(block.addr(), class, weight) else { return block };
    is_zero.then(|| note_zero(sampled));
    pointer(sampled)
}

/// Frees a small block if it is a sampled one.
#[inline(always)]
pub fn free_small(block: Block) -> Result<(), Block> {
    #[cold]
    #[inline(never)]
    fn free(block: Block) {
        remove(block.address());
        small::free_direct(block);
    }

    if !Client::Sampler.has(block.shard()) {
        return Err(block);
    }
    free(block);
    Ok(())
}

/// Samples a new block that came from no bin, if its turn has come. It may be null.
/// Inlined, this would make the fast path of every small block save registers.
#[inline(never)]
pub fn allocated(block: *mut u8, size: usize) -> *mut u8 {
    let weight = if block.is_null() { 0 } else { sampling::weigh(size, interval()) };
    if weight > 0 {
        record(block.addr(), size, weight);
    }
    block
}

/// Forgets a block that [`allocated`] has seen. It must not have been freed yet, or the sample could
/// be that of the next block at its address.
#[inline]
pub fn freeing(block: usize) {
    remove(block);
}

/// Runs `resize` on a block that [`allocated`] has seen. The result counts as a new block.
#[inline]
pub fn resizing(block: usize, size: usize, resize: impl FnOnce() -> *mut u8) -> *mut u8 {
    let (sample, resized) = (remove(block), resize());
    if let Some(sample) = sample.as_ref().filter(|_| resized.is_null()) {
        keep(block, sample);
    }
    allocated(resized, size)
}

/// Copies the samples out. This allocates, though never under a lock.
pub fn live_samples() -> Vec<Sample> {
    let mut samples = Vec::new();
    for Shelf(shelf) in &SAMPLES {
        loop {
            let mut table = shelf.lock();
            let count = table.iter().count();
            if count <= samples.spare_capacity_mut().len() {
                break samples.extend(table.iter().map(|(_, sample)| sample));
            }
            drop(table);
            samples.reserve(2 * count);
        }
    }
    samples
}

/// Gives back the memory of samples that are gone.
pub fn trim() {
    SAMPLES.iter().for_each(|shelf| shelf.0.lock().shrink());
}
