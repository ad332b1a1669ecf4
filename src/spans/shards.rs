//! An arena's shards, and which of them serves whom.

use super::block::Batch;
use super::remote::Remote;
use super::shard::Shard;
use crate::pages::{ARENAS_MAX, Arena};
use crate::policy::class::Class;
use crate::process::permanent::{self, Link};
use crate::process::settings::settings;
use crate::sys::lock::{Hold, Lock};
use crate::sys::numa;
use core::sync::atomic::Ordering::Relaxed;

const PER_ARENA: usize = (u16::MAX as usize + 1) / ARENAS_MAX;

/// Whom a shard serves. Threads share the remaining ones.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Client {
    /// Threads without a cache, such as those that are ending.
    Uncached = 0,
    /// `OnNode`, whose spans are never spilled ones.
    #[cfg(feature = "allocator-api2")]
    Bound = 1,
    /// A heap profile's samples, which no thread so takes for its own.
    #[cfg(feature = "profile")]
    Sampler = 2,
}

const FIRST_FOR_THREADS: usize = 3;

#[cfg(feature = "profile")]
impl Client {
    /// Whether the shard with this number serves it.
    #[inline(always)]
    pub fn has(self, shard: u16) -> bool {
        usize::from(shard) % PER_ARENA == self as usize
    }
}

static BY_ARENA: [Link<Shards>; ARENAS_MAX] = [const { Link::new() }; _];
static FOUNDING: Lock<()> = Lock::new(());

/// What `link` leads to, which is made of zeroes on first use.
///
/// # Safety
/// All zeroes is a valid `T`.
#[inline]
unsafe fn founded<T: Sync + 'static>(
    link: &Link<T>,
    fill_in: impl FnOnce(&mut T),
) -> Option<&'static T> {
    link.get().or_else(|| {
        let _guard = FOUNDING.lock();
        if link.get().is_none() {
            // SAFETY: as the caller promises.
            let new = unsafe { permanent::zeroed() }?;
            fill_in(new);
            link.set(new);
        }
        link.get()
    })
}

/// The shards of one arena.
pub struct Shards {
    arena: u16,
    shards: [Link<Shard>; PER_ARENA],
}

impl Shards {
    pub fn of(arena: &Arena) -> Option<&'static Self> {
        // SAFETY: zeroes are an integer and empty links.
        unsafe { founded(&BY_ARENA[usize::from(arena.number)], |new| new.arena = arena.number) }
    }

    /// Those that `arena` has so far.
    pub fn in_use(arena: &Arena) -> impl Iterator<Item = &'static Shard> + use<> {
        BY_ARENA[usize::from(arena.number)]
            .get()
            .into_iter()
            .flat_map(|it| it.shards.iter().filter_map(Link::get))
    }

    pub fn everywhere() -> impl Iterator<Item = &'static Shard> {
        Arena::all().flat_map(Self::in_use)
    }

    #[inline]
    pub(super) fn numbered(number: u16) -> Option<&'static Shard> {
        let number = usize::from(number);
        BY_ARENA[number / PER_ARENA].get()?.shards[number % PER_ARENA].get()
    }

    /// The number of the arena that has the shard with this number.
    #[inline]
    pub fn arena_of(shard: u16) -> u16 {
        shard / PER_ARENA as u16
    }

    fn at(&self, index: usize) -> Option<&'static Shard> {
        let number = self.arena * PER_ARENA as u16 + index as u16;
        // SAFETY: zeroes are a shard with no spans.
        unsafe { founded(&self.shards[index], |new| new.number = number) }
    }

    pub fn serving(&self, client: Client) -> Option<&'static Shard> {
        self.at(client as usize)
    }

    /// Enters a shard that has no thread, or failing that the one that goes with this CPU. Each shard
    /// keeps a partly used span of each class, so there are only twice as many as can be busy at once,
    /// and on a small machine eight, for its threads that mostly wait.
    pub fn join(&self) -> Option<&'static Shard> {
        let count = (2 * settings().cpus).clamp(8, PER_ARENA - FIRST_FOR_THREADS);
        let shard = |index: usize| self.at(FIRST_FOR_THREADS + index);
        let is_now_ours =
            |shard: &&Shard| shard.threads.compare_exchange(0, 1, Relaxed, Relaxed).is_ok();
        let shared =
            || shard(numa::current_cpu().unwrap_or(0) as usize % count).inspect(|it| it.enter());
        (0..count).map_while(shard).find(is_now_ours).or_else(shared)
    }

    /// Fills `batch` for `shard` from the holes in the spans of threads that have ended.
    pub fn fill_from_abandoned(shard: &Shard, class: Class, batch: &mut Batch) {
        let own = BY_ARENA[usize::from(Self::arena_of(shard.number))].get().into_iter();
        let of_threads =
            own.flat_map(|it| it.shards[FIRST_FOR_THREADS..].iter().map_while(Link::get));
        for other in of_threads.filter(|other| other.is_worth_taking_over()) {
            if batch.len() == 0 {
                shard.take_over(other, class, batch);
            }
        }
    }

    /// The boxes for the remote frees of `shard`, which are made when they are first needed.
    pub(super) fn remote_of(shard: &Shard) -> Option<&'static Remote> {
        shard.remote.get().or_else(|| {
            let _guard = FOUNDING.try_lock()?;
            if shard.remote.get().is_none() {
                // SAFETY: zeroes are empty boxes.
                shard.remote.set(unsafe { permanent::zeroed() }?);
            }
            shard.remote.get()
        })
    }
}

/// Visits every lock of this layer, in the order in which they are taken.
pub fn each_lock(mut visit: impl FnMut(&'static dyn Hold)) {
    visit(&FOUNDING);
    Shards::everywhere()
        .filter_map(|shard| shard.remote.get())
        .flat_map(Remote::locks)
        .for_each(&mut visit);
    Shards::everywhere().for_each(|shard| visit(&shard.lists));
}
