//! What all threads of a pool share: its free space, its budget and its list of caches.
//!
//! One lock guards them, and is never held while memory is pinned or a device is called. Blocks
//! move between caches and the free space only under it, so a thread that holds it and finds no
//! room has missed none.

use super::block::Header;
use super::limits::Limits;
use super::space::Space;
use super::stats::{Ledger, PoolStats};
use crate::pinned::backend::host;
use crate::pinned::backend::region::{Pinner, Region};
use crate::pinned::error::{Error, bail};
use crate::pinned::lanes::closing::Closing;
use crate::pinned::lanes::quarantine::Quarantine;
use crate::pinned::lanes::routes::{self, Routes};
use crate::pinned::sync::{Mutex, MutexGuard, lock};
use std::any::Any;
use std::mem;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Weak};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

/// The right to use a block. It travels between buffers, caches and lanes as one pointer.
///
/// Dropping it leaks the memory, so that unwinding can never free what a copy is using.
pub type Block = Box<Header<Central>>;

pub type Route = routes::Route<Header<Central>>;

pub type Cache = super::cache::Cache<Header<Central>>;

/// The first and the longest pause between two looks at what announces nothing when it comes
/// free: events, and blocks that enter a cache or the quarantine.
pub const PAUSES: [Duration; 2] = [Duration::from_micros(20), Duration::from_millis(1)];

/// The name of the pool's own threads.
const THREAD_NAME: &str = "numaheap-pin";

#[repr(C)]
pub struct Central {
    // The hot path reads these four, so they come first and far from the lock.
    /// Tells this pool from every other that the process has had.
    pub id: u64,
    generation: u32,
    /// Whether a buffer that is dropped waits for a fence.
    pub quarantines: bool,
    pub limits: Limits,
    /// The decay time, or none if the pool may not keep a thread for its upkeep.
    pub decay: Option<Duration>,
    /// The pool itself, for the threads that it starts.
    pub this: Weak<Self>,
    pub routes: Routes<Header<Self>>,
    pub quarantine: Quarantine<Header<Self>>,
    pub ledger: Ledger,
    pub pinner: Pinner,
    /// What the layers above keep for as long as the back end.
    pub belongings: Mutex<Vec<Arc<dyn Any + Send + Sync>>>,
    /// Set once every handle to the pool has been dropped.
    pub closing: Closing,
    pub state: Mutex<State>,
    /// Signalled when the free space or the budget changes, and when a fence ends.
    changed: Condvar,
}

#[repr(align(128))]
pub struct State {
    pub space: Space<Arc<Region>>,
    pub budget: Budget,
    pub fence: Fence,
    pub drain: Drain,
    pub upkeep: Upkeep,
    pub caches: Vec<Arc<Cache>>,
    /// How many threads wait on `changed`. Signalling nobody would still cost a system call.
    waiting: usize,
    /// Without the hits of the caches above.
    pub hits: u64,
    pub misses: u64,
    pub waits: u64,
}

pub type Locked<'a> = MutexGuard<'a, State>;

#[derive(Default)]
pub struct Budget {
    /// Bytes that are being pinned or unpinned, and are not in the space.
    pub in_transit: usize,
    /// How many of the regions being pinned will have room for other threads' requests.
    pub shared_in_transit: usize,
    /// What does not decay: the initial size or a reserve, until the next trim.
    pub reserved: usize,
    /// Whether the initial size has been tried.
    pub started: bool,
    /// Whether a region that was not made for one large block has been pinned since the last
    /// unpinning.
    pub has_shared_region: bool,
    /// Whether pinning up to the target has failed since the last unpinning.
    pub target_refused: bool,
    /// Whether the machine or a cgroup was short of memory at the last look.
    pub is_short: bool,
}

/// The latest clearing of the quarantine.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fence {
    RunningSince(Instant),
    Passed,
    Failed,
}

/// The thread that empties a closed pool.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Drain {
    Absent,
    Running,
    /// More has come since it began its round.
    Behind,
}

/// The thread that gives idle memory back.
pub enum Upkeep {
    Absent,
    Starting,
    Running(Thread),
}

impl State {
    pub fn give(&mut self, blocks: impl IntoIterator<Item = Block>) {
        for block in blocks {
            debug_assert!(!block.uses.any());
            self.space.give(block.range());
        }
    }

    /// Empties the caches of threads that have ended, or of `all`, and forgets the former.
    pub fn raid(&mut self, all: bool) {
        let mut caches = mem::take(&mut self.caches);
        caches.retain_mut(|cache| {
            let ended = Arc::get_mut(cache).is_some();
            if all || ended {
                self.give(cache.shelf.raid());
            }
            if ended {
                self.hits += cache.hits.load(Relaxed);
            }
            !ended
        });
        self.caches = caches;
    }
}

impl Central {
    pub fn new(
        limits: Limits,
        pinner: Pinner,
        quarantines: bool,
        decay: Option<Duration>,
    ) -> Arc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            id: NEXT_ID.fetch_add(1, Relaxed),
            generation: host::generation(),
            quarantines,
            limits,
            decay,
            routes: Routes::new(),
            quarantine: Quarantine::new(),
            ledger: Ledger::default(),
            pinner,
            belongings: Mutex::default(),
            closing: Closing::default(),
            state: Mutex::new(State {
                space: Space::new(limits.page),
                budget: Budget::default(),
                fence: Fence::Passed,
                drain: Drain::Absent,
                upkeep: Upkeep::Absent,
                caches: Vec::new(),
                waiting: 0,
                hits: 0,
                misses: 0,
                waits: 0,
            }),
            changed: Condvar::new(),
        })
    }

    /// Whether this is a forked child's copy, whose locks may be held and whose driver is dead.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.generation != host::generation()
    }

    pub fn check_process(&self) -> Result<(), Error> {
        if self.is_inherited() {
            bail!(Forked, "this pinned pool belongs to the parent process; build one after fork");
        }
        Ok(())
    }

    /// Adds a thread's cache, unless the pool has been dropped.
    pub fn enrol(&self, cache: &Arc<Cache>) -> bool {
        let mut state = lock(&self.state);
        let open = !self.closing.is_closed();
        if open {
            state.raid(false);
            state.caches.push(cache.clone());
        }
        open
    }

    /// The bytes that wait for a device, in lanes and in the quarantine.
    pub fn pending(&self) -> usize {
        self.routes.pending() + self.quarantine.bytes()
    }

    pub fn stats(&self) -> PoolStats {
        let (pending, streams) = (self.pending(), self.routes.len());
        let traffic = self.ledger.read();
        PoolStats { streams, traffic, ..Self::count(&lock(&self.state), pending) }
    }

    fn count(state: &State, pending: usize) -> PoolStats {
        let caches = || state.caches.iter();
        let free = state.space.free() + caches().map(|cache| cache.bytes()).sum::<usize>();
        PoolStats {
            pinned: state.space.total(),
            in_use: state.space.total().saturating_sub(free + pending),
            pending,
            hits: state.hits + caches().map(|cache| cache.hits.load(Relaxed)).sum::<u64>(),
            misses: state.misses,
            waits: state.waits,
            ..PoolStats::default()
        }
    }

    pub fn wait<'a>(&self, mut state: Locked<'a>, pause: Duration) -> Locked<'a> {
        state.waiting += 1;
        let woken = self.changed.wait_timeout(state, pause);
        let (mut state, _) = woken.expect("the pinned pool's records are sound");
        state.waiting -= 1;
        state
    }

    pub fn announce(&self, state: &State) {
        if state.waiting > 0 {
            self.changed.notify_all();
        }
    }
}

/// Runs `work` on a new thread that takes no signals, and tells whether one could be started.
pub fn in_background(work: impl FnOnce() + Send + 'static) -> bool {
    host::without_signals(|| thread::Builder::new().name(THREAD_NAME.into()).spawn(work).is_ok())
}
