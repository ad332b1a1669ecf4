//! Gives memory back: what has been idle for the decay time, and what the system runs short of.

use crate::node::purge::{self, Scope};
use crate::node::settings::settings;
use crate::node::{Arena, budget};
use crate::policy::units::{FRAME, MIB, NURSERY_FRAMES};
use crate::sys::clock;
use crate::thread::sweep;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use core::time::Duration;

/// With less free memory than this, the heap is not what the system is short of.
const WORTH_WATCHING: usize = 16 * MIB;

/// Milliseconds between looks at the limits with less than that, which are of use only for what has
/// been freed meanwhile.
const SELDOM: u64 = 50;

static NEXT_TICK: AtomicU64 = AtomicU64::new(0);

/// Runs a tick if one is due and no other thread has started it.
#[inline]
pub fn if_due() {
    if budget::charged() <= NURSERY_FRAMES * FRAME {
        return;
    }
    let (now, due) = (clock::millis(), NEXT_TICK.load(Relaxed));
    if now >= due
        && NEXT_TICK.compare_exchange(due, now + settings().decay.tick(), Relaxed, Relaxed).is_ok()
        && due > 0
    {
        tick(now);
    }
}

#[cold]
fn tick(now: u64) {
    sweep::idle();
    if let Some(cutoff) = settings().decay.cutoff(now) {
        Arena::all().for_each(|arena| _ = arena.purge(Scope::IdleSince(cutoff), usize::MAX));
    }
}

/// Whether further ticks would find nothing to do until somebody announces idle memory.
pub fn is_finished() -> bool {
    sweep::is_finished()
        && (settings().decay.is_never() || !Arena::all().any(Arena::has_pages_to_decay))
}

/// The helper's part in giving back.
#[derive(Default)]
pub struct Keeper {
    /// `None` while there is nothing to do.
    next_tick: Option<u64>,
    next_look: u64,
}

impl Keeper {
    /// Does what is due. Returns the time until more is, or `None` if nothing will be.
    pub fn work(&mut self) -> Option<Duration> {
        let now = clock::millis();
        if self.next_tick.is_none_or(|due| now >= due) {
            if self.next_tick.is_some() {
                tick(now);
            }
            self.next_tick = (!is_finished()).then(|| now + settings().decay.tick());
        }
        let next_tick = self.next_tick?;
        if now >= self.next_look {
            self.next_look = now + look_at_limits();
        }
        Some(Duration::from_millis(next_tick.min(self.next_look) - now))
    }
}

/// Gives back what a limit calls for, and returns the milliseconds until it could call for more.
fn look_at_limits() -> u64 {
    let slack = budget::read_slack();
    if slack.to_keep < 0 {
        let needed = slack.to_keep.unsigned_abs();
        let purged = purge::anywhere(needed);
        if purged < needed {
            sweep::idle();
            purge::anywhere(needed - purged);
        }
    }
    let idle: usize = Arena::all().map(|arena| arena.total(|totals| &totals.idle)).sum();
    slack.safe_for().max(if idle < WORTH_WATCHING { SELDOM } else { 0 })
}
