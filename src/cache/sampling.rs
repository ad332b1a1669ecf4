//! Picks the blocks that a heap profile samples, at no cost to a hit in a bin.
//!
//! What a thread allocates is cut into windows of the sampling interval, and one point is drawn at
//! random in each. Every byte so has the same chance, whatever rhythm the program has, and a run of
//! blocks from one place is measured to within a window.
//!
//! A bin counts its pops anyway, and fails one at the end of each lap. Each class therefore has its
//! own windows, and a lap is cut short so that it ends on the pop that is to be sampled.

use super::countdown::Countdown;
use super::record::Cache;
use crate::policy::class::Class;
use crate::process::permanent;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

static IS_ON: AtomicBool = AtomicBool::new(false);

/// Whether the heap samples. That is decided before its first block.
#[inline(always)]
pub fn is_on() -> bool {
    cfg!(feature = "profile") || IS_ON.load(Relaxed)
}

pub fn switch_on() {
    IS_ON.store(true, Relaxed);
}

/// How many bytes the block of a miss stands for. It is zero unless the block is to be sampled. The
/// cache's thread has just retreated from the bin of `class`.
pub fn weigh_miss(cache: &Cache, class: Class, interval: usize) -> usize {
    // SAFETY: zeroes are countdowns that have not started.
    let new =
        || unsafe { permanent::zeroed() }.map(|it| &*it).inspect(|it| cache.countdowns.set(it));
    let Some(countdowns) = cache.countdowns.get().or_else(new) else { return 0 };
    let (countdown, bin) = (&countdowns[class.index()], cache.bin(class));
    if countdown.is_for(interval) && bin.pops() != 0 {
        return 0;
    }
    let window = (interval / class.size()).max(1);
    let popped = if countdown.is_for(interval) {
        countdown.next_lap()
    } else {
        countdown.start(interval, window);
        1
    };
    let points = countdown.advance(popped, window);
    // The bin now counts pops that never happened.
    cache.count_pops(class, bin.end_lap_after(countdown.next_lap() as u32).wrapping_neg());
    points * window * class.size()
}

/// The same for a block of `size` bytes that no bin counts.
#[inline(never)]
pub fn weigh(size: usize, interval: usize) -> usize {
    thread_local!(static BYTES: Countdown = const { Countdown::new() });

    if size >= interval {
        return size;
    }
    BYTES.with(|countdown| {
        if !countdown.is_for(interval) {
            countdown.start(interval, interval);
        }
        countdown.advance(size, interval).saturating_mul(interval)
    })
}
