//! What all threads of a pool share: its free space, its budget and its list of caches.
//!
//! One lock guards them, and is never held while memory is pinned or a device is called. Blocks
//! move between caches and the free space only under it, so a thread that holds it and finds no
//! room has missed none. `budget` has what makes the pool grow and shrink.

use super::block::{Block, Header};
use super::budget::{self, Budget};
use super::cache::{self, Cache};
use super::shelf::{Pushed, Shelf};
use super::size;
use super::space::Space;
use super::stats::{Ledger, PoolStats};
use crate::pinned::backend::host;
use crate::pinned::backend::region::{Pinner, Region};
use crate::pinned::error::{Error, ErrorKind, bail};
use crate::pinned::lanes::lane::Awaiting;
use crate::pinned::lanes::routes::Routes;
use crate::pinned::sync::{Mutex, MutexGuard, lock};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Condvar};
use std::time::{Duration, Instant};
use std::{mem, thread};

pub use super::budget::Limits;

/// The first and the longest pause between two looks at what announces nothing when it comes
/// free: events, and blocks that enter a cache.
pub const PAUSES: [Duration; 2] = [Duration::from_micros(20), Duration::from_millis(1)];

/// An event takes some microseconds to complete even on an idle stream, and the pool may only just
/// have recorded it. It allows this long before it concludes that the work is not done.
const GRACE: Duration = Duration::from_micros(200);

/// The name of the short-lived threads that pin and unpin.
const THREAD_NAME: &str = "numaheap-pin";

#[repr(C)]
pub struct Central {
    // The hot path reads these three, so they come first and far from the lock.
    /// Tells this pool from every other that the process has had.
    pub id: u64,
    pub page: usize,
    generation: u32,
    pub limits: Limits,
    pub routes: Routes<Block>,
    pub ledger: Ledger,
    pub pinner: Pinner,
    /// Set once every handle to the pool has been dropped.
    closed: AtomicBool,
    pub state: Mutex<State>,
    /// Signalled when the free space or the budget changes.
    changed: Condvar,
}

#[repr(align(128))]
pub struct State {
    pub space: Space<Arc<Region>>,
    pub budget: Budget,
    caches: Vec<Arc<Cache>>,
    /// How many threads wait on `changed`. Signalling nobody would still cost a system call.
    waiting: usize,
    /// Without the hits of the caches above.
    hits: u64,
    misses: u64,
    waits: u64,
}

pub type Locked<'a> = MutexGuard<'a, State>;

impl State {
    fn give(&mut self, blocks: impl IntoIterator<Item = Block>) {
        for block in blocks {
            self.space.give(block.start..block.start + block.size);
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

/// One caller's wait for memory to come back.
pub struct Wait {
    patience: Duration,
    began: Option<Instant>,
    pause: Duration,
}

impl Wait {
    pub fn new(patience: Duration) -> Self {
        Self { patience, began: None, pause: PAUSES[0] }
    }

    /// Returns when it is time to look again, or false at once if the patience is spent.
    pub fn pause(&mut self, pool: &Central) -> bool {
        let first = self.began.is_none();
        let waited = self.began.get_or_insert_with(Instant::now).elapsed();
        let left = self.patience.saturating_sub(waited);
        if left.is_zero() && !first {
            return false;
        }
        let mut state = lock(&pool.state);
        state.waits += u64::from(first);
        drop(pool.wait(state, self.pause.min(left)));
        self.pause = (self.pause * 2).min(PAUSES[1]);
        true
    }
}

impl Central {
    pub fn new(limits: Limits, pinner: Pinner) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let page = host::page_size();
        Self {
            id: NEXT_ID.fetch_add(1, Relaxed),
            page,
            generation: host::generation(),
            limits,
            routes: Routes::new(),
            ledger: Ledger::default(),
            pinner,
            closed: AtomicBool::new(false),
            state: Mutex::new(State {
                space: Space::new(page),
                budget: Budget::default(),
                caches: Vec::new(),
                waiting: 0,
                hits: 0,
                misses: 0,
                waits: 0,
            }),
            changed: Condvar::new(),
        }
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
        let open = !self.closed.load(SeqCst);
        if open {
            state.raid(false);
            state.caches.push(cache.clone());
        }
        open
    }

    /// The slow path of allocation. At the maximum it tries for `patience`.
    #[cold]
    pub fn take(self: &Arc<Self>, len: usize, patience: Duration) -> Result<Block, Error> {
        self.check_process()?;
        let size = self.limits.block_size(len, self.page)?;
        let class = size::class(size);
        let cache = class.and_then(|_| Cache::of(self));
        if let Some(block) = class.and_then(|class| cache.as_ref()?.pop(class)) {
            return Ok(block);
        }
        let grace = if patience.is_zero() { GRACE } else { Duration::ZERO };
        let mut wait = Wait::new(patience);
        loop {
            let error = match self.find(size, cache.as_deref(), grace) {
                Err(error) if error.kind() == ErrorKind::Exhausted => error,
                result => return result,
            };
            if patience.is_zero() {
                return Err(error);
            } else if !wait.pause(self) {
                bail!(Exhausted, "timed out after {patience:?}: {error}");
            }
        }
    }

    /// Looks in the free space, behind the streams and in every cache, and only then pins.
    fn find(
        self: &Arc<Self>,
        size: usize,
        cache: Option<&Cache>,
        grace: Duration,
    ) -> Result<Block, Error> {
        let mut state = lock(&self.state);
        let mut pinned = false;
        if self.should_pin_apart(&state, size) {
            (state, pinned) = self.pin_apart(state);
        }
        let mut reclaimed = false;
        let block = loop {
            if let Some(block) = self.carve(&mut state, size) {
                break block;
            }
            if !mem::replace(&mut reclaimed, true) {
                let is_last_chance = self.room(&state) < size;
                drop(state);
                self.reclaim_within(if is_last_chance { grace } else { Duration::ZERO });
                state = lock(&self.state);
                continue;
            }
            state.raid(true);
            if let Some(block) = self.carve(&mut state, size) {
                break block;
            }
            let grew;
            (state, grew) = self.make_room(state, size)?;
            pinned |= grew;
        };
        if pinned {
            state.misses += 1;
            state = self.drop_outgrown(state, size);
        } else {
            state.hits += 1;
        }
        if let Some((cache, class)) = cache.zip(size::class(size)) {
            self.stock(&mut state, cache, class);
        }
        self.keep_ready(state);
        Ok(block)
    }

    fn carve(self: &Arc<Self>, state: &mut State, size: usize) -> Option<Block> {
        let (start, region) = state.space.take(size)?;
        Some(Box::new(Header { start, size, node: region.node, pool: self.clone() }))
    }

    /// Fills half of a stack that has run dry, so that the lock is taken once for many blocks.
    fn stock(self: &Arc<Self>, state: &mut State, cache: &Cache, class: usize) {
        let size = size::of_class(class);
        let blocks = (1..cache::depth(size) / 2).map_while(|_| self.carve(state, size));
        // In reverse, so that they are handed out in the order of their addresses.
        for block in blocks.collect::<Vec<_>>().into_iter().rev() {
            if let Pushed::Full(block) = cache.shelf.push(class, block) {
                state.give([block]);
            }
        }
    }

    /// Returns blocks to the free space. The iterator runs under the lock.
    pub fn give(&self, blocks: impl IntoIterator<Item = Block>) {
        let mut state = lock(&self.state);
        state.give(blocks);
        self.announce(&state);
        if self.pinner.is_mlock() && self.closed.load(SeqCst) {
            self.unpin_spare(state);
        }
    }

    /// Takes back what the devices have done with, or will have within `time`.
    fn reclaim_within(&self, time: Duration) {
        let began = Instant::now();
        let mut pause = PAUSES[0];
        while self.routes.reclaim(|blocks| self.give(blocks)) == Awaiting::Device
            && began.elapsed() < time
        {
            thread::sleep(pause);
            pause = (pause * 2).min(PAUSES[1]);
        }
    }

    /// Unpins all that is free.
    pub fn trim(&self) {
        self.reclaim_within(GRACE);
        let mut state = lock(&self.state);
        while state.budget.is_changing() {
            state = self.wait(state, PAUSES[1]);
        }
        state.raid(true);
        self.unpin_spare(state);
    }

    /// Runs when the last handle is dropped. Buffers and transfers may live on.
    pub fn close(self: &Arc<Self>) {
        self.closed.store(true, SeqCst);
        let mut state = lock(&self.state);
        state.raid(true);
        let caches = state.caches.clone();
        let blocks_are_out = state.space.free() < state.space.total();
        drop(state);
        Shelf::close(caches.iter().map(|cache| &cache.shelf), blocks_are_out);
        self.trim();
        self.drain_if_closed();
    }

    /// Sees to blocks that wait behind a stream when nobody will allocate, and so poll, again.
    pub fn drain_if_closed(self: &Arc<Self>) {
        if self.closed.load(SeqCst) && self.routes.pending() > 0 {
            let pool = self.clone();
            in_background(move || {
                pool.reclaim_within(Duration::MAX);
                pool.trim();
            });
        }
    }

    /// Drops the back end now, on a thread that may wait. Nothing else refers to the pool.
    pub fn finish(&mut self) {
        if self.state.get_mut().is_ok_and(|state| state.space.total() == 0) {
            self.pinner.backend = None;
        }
    }

    pub fn stats(&self) -> PoolStats {
        let (pending, streams) = (self.routes.pending(), self.routes.len());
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

impl Drop for Central {
    /// The last buffer's drop can lead here, and must not wait for the device: a thread does that.
    fn drop(&mut self) {
        let Ok(state) = self.state.get_mut() else {
            return;
        };
        let space = mem::replace(&mut state.space, Space::new(self.page));
        let pinner = Pinner { backend: self.pinner.backend.take(), node: None };
        if pinner.is_mlock() {
            return budget::dismantle(space, &pinner);
        }
        // If there is no thread to be had, both are leaked.
        let remains = mem::ManuallyDrop::new((space, pinner));
        in_background(move || {
            let (space, pinner) = mem::ManuallyDrop::into_inner(remains);
            budget::dismantle(space, &pinner);
        });
    }
}

/// Runs `work` on a new thread, and tells whether one could be started.
pub fn in_background(work: impl FnOnce() + Send + 'static) -> bool {
    thread::Builder::new().name(THREAD_NAME.into()).spawn(work).is_ok()
}
