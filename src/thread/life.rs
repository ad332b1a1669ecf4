//! How a thread gets a cache, moves it to another node, and gives it up.
//!
//! Caches are never freed. One whose thread has ended waits for the next thread. A few of those stay
//! *warm*: they keep their shard and their tiny blocks, as the cache of a sleeping thread would, and
//! are swept like one. So threads that come and go neither fill nor empty bins.
//!
//! A cache costs more memory than a few blocks do. So in a *crowd*, where there are many more threads
//! than can run, a thread gets a new one only once it has shown that it needs one.

use crate::node::Arena;
use crate::node::permanent::{self, Link};
use crate::node::settings::settings;
use crate::policy::class::TINY_MAX;
use crate::sys::lock::{Hold, Lock};
use crate::sys::sync::AtomicU32;
use crate::sys::thread::ExitHook;
use crate::thread::cache::Cache;
use crate::thread::local::{self, ENDED, NO_CACHE};
use crate::thread::{small, sweep};
use core::ffi::c_void;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::OnceLock;

/// A thread that has only freed gets a cache after this many blocks. The C library frees a few
/// after the last exit hook has run, and a cache made then would never be given up.
const UNCACHED_FREES: u32 = 8;

/// A warm cache holds a few mebibytes at most.
const WARM_MAX: usize = 4;

/// So many threads are a crowd, unless the process has more than a quarter as many CPUs.
const CROWD: usize = 64;

/// A thread in a crowd makes this many calls without a cache. They cost less than its start did.
const REFUSALS_MAX: u32 = 32;

static ALL: Link<Cache> = Link::new();
static COUNT: AtomicUsize = AtomicUsize::new(0);
static WARM: Link<Cache> = Link::new();
static EMPTIED: Link<Cache> = Link::new();
/// How many caches are warm or about to be.
static WARM_COUNT: AtomicUsize = AtomicUsize::new(0);
static REGISTRY: Lock<()> = Lock::with_state(AtomicU32::new(0));
static EXIT_HOOK: OnceLock<Option<ExitHook>> = OnceLock::new();

/// Lets threads have caches. Without a key for the exit hook, they all go without.
pub fn prepare() {
    EXIT_HOOK.get_or_init(|| ExitHook::new(on_exit));
}

/// Every cache, in use or not.
pub fn caches() -> impl Iterator<Item = &'static Cache> {
    ALL.chain(|cache| &cache.next)
}

/// Visits every lock of this layer, in the order in which they are taken.
pub fn each_lock(mut visit: impl FnMut(&'static dyn Hold)) {
    visit(sweep::lock());
    visit(&REGISTRY);
    caches().for_each(|cache| visit(&cache.lock));
}

impl Cache {
    /// This thread's cache, drawing on the node that the thread is on now.
    #[inline]
    pub(super) fn for_allocating() -> Option<&'static Self> {
        Self::attached().or_else(Self::attach).map(Self::keep_up)
    }

    /// The same, but a thread that has only freed a few blocks is given none.
    #[inline]
    pub(super) fn for_freeing() -> Option<&'static Self> {
        let cache = Self::attached().or_else(|| {
            let frees = local::with(|local| {
                local.uncached_frees.replace(local.uncached_frees.get().saturating_add(1))
            });
            (frees >= UNCACHED_FREES).then(Self::attach).flatten()
        });
        cache.map(Self::keep_up)
    }

    #[inline]
    fn keep_up(&'static self) -> &'static Self {
        if self.has_moved() {
            self.follow();
        }
        self
    }

    #[inline]
    pub(super) fn has_moved(&self) -> bool {
        self.roams.load(Relaxed) && self.is_away()
    }

    #[inline(never)]
    fn is_away(&self) -> bool {
        self.arena().is_some_and(|arena| arena.site != settings().plan.current_site())
    }

    /// Sends everything home, and draws on the thread's new node from now on.
    #[cold]
    fn follow(&self) {
        Self::empty_own();
        let before = self.shard.get();
        if self.join().is_some() {
            before.inspect(|shard| shard.leave());
        }
    }

    /// Makes an empty cache draw on the calling thread's arena.
    fn join(&self) -> Option<()> {
        let arena = Arena::current()?;
        let shard = arena.join_shard()?;
        let _guard = self.lock.lock();
        self.move_to(arena);
        self.shard.set(shard);
        self.owner.store(shard.number, Relaxed);
        self.roams.store(settings().plan.follows_threads(), Relaxed);
        Some(())
    }

    #[cold]
    fn attach() -> Option<&'static Self> {
        let has_ended = local::with(|local| local.uncached_frees.get() == ENDED);
        let hook = EXIT_HOOK.get()?.filter(|_| !has_ended)?;
        if must_wait() {
            // The hook keeps the C library's last frees from making a cache that nobody gives up.
            if local::with(|local| local.refusals.replace(local.refusals.get() + 1)) == 0 {
                hook.set(&NO_CACHE);
            }
            return None;
        }
        let cache = Self::take_warm().or_else(Self::take_emptied)?;
        // Setting the hook may allocate, which finds the cache in place.
        local::with(|local| local.cache.set(cache));
        if !hook.set(cache) {
            Self::detach();
        }
        Self::attached()
    }

    fn take_warm() -> Option<&'static Self> {
        let _guard = REGISTRY.lock();
        WARM.take_first(|cache| &cache.next_vacant)
            .inspect(|_| _ = WARM_COUNT.fetch_sub(1, Relaxed))
    }

    fn take_emptied() -> Option<&'static Self> {
        let guard = REGISTRY.lock();
        let cache = EMPTIED.take_first(|cache| &cache.next_vacant).or_else(|| {
            // SAFETY: all zeroes is a cache that nobody uses.
            let cache: &Self = unsafe { permanent::zeroed() }?;
            ALL.prepend(cache, |cache| &cache.next);
            COUNT.fetch_add(1, Relaxed);
            Some(cache)
        })?;
        drop(guard);
        if cache.join().is_none() {
            cache.vacate(&EMPTIED);
            return None;
        }
        Some(cache)
    }

    fn vacate(&'static self, list: &Link<Self>) {
        let _guard = REGISTRY.lock();
        list.prepend(self, |cache| &cache.next_vacant);
    }

    /// Gives up this thread's cache. Whatever it allocates later goes straight to an arena.
    fn detach() {
        local::with(|local| local.uncached_frees.set(ENDED));
        let Some(cache) = Self::attached() else { return };
        let one_more = |count: usize| (count < WARM_MAX).then_some(count + 1);
        let stays_warm = WARM_COUNT.fetch_update(Relaxed, Relaxed, one_more).is_ok();
        if stays_warm {
            Self::empty_own_above(TINY_MAX);
        } else {
            small::free_own_stacks();
            cache.shard.get().inspect(|shard| shard.leave());
        }
        local::with(|local| local.cache.set(&NO_CACHE));
        cache.grown_to.iter().for_each(|pages| pages.store(0, Relaxed));
        cache.vacate(if stays_warm { &WARM } else { &EMPTIED });
    }
}

/// Whether this thread is new to a crowd in which no cache is vacant.
fn must_wait() -> bool {
    WARM.get().or_else(|| EMPTIED.get()).is_none()
        && COUNT.load(Relaxed) >= CROWD.max(4 * settings().cpus.len())
        && local::with(|local| local.refusals.get() < REFUSALS_MAX)
}

extern "C" fn on_exit(_cache: *mut c_void) {
    Cache::detach();
}
