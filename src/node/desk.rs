//! Where workers leave word for the helper, which lies in a layer above and may not exist.

use crate::node::permanent::Link;
use crate::node::rush::Rush;
use crate::node::{Arena, budget};
use crate::policy::stock::{HELPER_THRESHOLD, NOTABLE_DEMAND};
use crate::sys::bell::{Bell, Call};
use crate::sys::clock;
use core::sync::atomic::Ordering::{AcqRel, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicUsize};

/// What workers and the arena's helper tell each other.
#[repr(align(128))]
pub struct Desk {
    pub rush: Rush,
    /// [`Arena::cpus`], or zero until it is needed.
    pub(super) cpus: AtomicUsize,
    pub bell: Bell,
    /// Bytes of fresh memory handed out since the helper last looked.
    pub demand: AtomicUsize,
    /// The size of the latest such request.
    pub request: AtomicUsize,
    /// The helper wants to be called when the stock falls under this many bytes.
    pub low_mark: AtomicUsize,
    /// The stock has not reached its target since the latest demand. Changes under the chores lock.
    pub is_stocking: AtomicBool,
    /// Earlier demand no longer counts. Changes under the chores lock.
    pub demand_is_cancelled: AtomicBool,
    /// The arena has been busy in a large heap since anyone tried to start its helper.
    wants_helper: AtomicBool,
    /// It has a helper, or is to have none.
    pub helper_is_decided: AtomicBool,
    /// The helper has a CPU to itself, and empties and fills the shards' trays.
    pub takes_errands: AtomicBool,
}

/// The bell of the helper that gives memory back, whichever arena it serves.
static KEEPER: Link<Bell> = Link::new();

/// Says that some memory may now be idle, in an arena or in a thread's cache.
#[inline]
pub fn announce_idle_memory() {
    if let Some(bell) = KEEPER.get() {
        bell.ring(Call::Freed);
    }
}

/// Directs those announcements to the helper of `arena`.
pub fn appoint_keeper(arena: &'static Arena) {
    KEEPER.set(&arena.desk.bell);
}

/// Some arena's `wants_helper` is set.
static ANY_WISH: AtomicBool = AtomicBool::new(false);

impl Arena {
    /// Notes that `bytes` of fresh memory were handed out.
    pub(super) fn note_demand(&self, bytes: usize) {
        let unseen = self.desk.demand.fetch_add(bytes, Relaxed) + bytes;
        self.desk.request.store(bytes, Relaxed);
        let is_low = || self.total(|totals| &totals.stock) < self.desk.low_mark.load(Relaxed);
        if (unseen >= NOTABLE_DEMAND || is_low()) && !self.desk.rush.is_on(clock::millis()) {
            self.desk.bell.ring(Call::Stock);
        }
    }

    /// Makes the helper stop stocking until there is new demand.
    pub fn cancel_demand(&self) {
        let _chores = self.chores.lock();
        self.desk.demand.store(0, Relaxed);
        self.desk.is_stocking.store(false, Relaxed);
        self.desk.demand_is_cancelled.store(true, Relaxed);
    }

    #[inline]
    pub(super) fn wish_for_helper(&self) {
        if !self.desk.helper_is_decided.load(Relaxed) && budget::charged() > HELPER_THRESHOLD {
            self.desk.wants_helper.store(true, Relaxed);
            ANY_WISH.store(true, Release);
        }
    }

    #[inline]
    pub fn helper_is_wanted() -> bool {
        ANY_WISH.load(Relaxed)
    }

    /// The arenas that have wished for a helper since the last call.
    pub fn take_helper_wishes() -> impl Iterator<Item = &'static Self> {
        ANY_WISH.swap(false, AcqRel);
        Self::all().filter(|arena| arena.desk.wants_helper.swap(false, Relaxed))
    }
}
