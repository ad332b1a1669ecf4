//! The slow path of allocation: where a block is looked for, and how long a caller waits.

use super::block::Header;
use super::cache;
use super::central::{Block, Cache, Central, Locked, PAUSES, State};
use super::fence::{EVENT_GRACE, WORTH_A_FENCE};
use super::limits::Request;
use super::shelf::Pushed;
use super::size::{self, LARGEST_CACHED};
use crate::pinned::backend::host;
use crate::pinned::error::{Error, ErrorKind};
use crate::pinned::lanes::routes::Reach;
use crate::pinned::sync::lock;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The most blocks that are cut for a cache at once, which is how long others wait for the lock.
const STOCK: usize = 32;

/// How long a caller who gave no time-out waits for a fence, when the pool cannot grow. A dropped
/// buffer is then as good as free unless the device is stuck.
const FENCE_PATIENCE: Duration = Duration::from_secs(5);

/// While the pool can grow, a caller waits for a fence as long as pinning the quarantine's bytes
/// again would take, at about this many a microsecond. So growth slows down behind a busy device.
const PINNING_SPEED: usize = 4096;

/// One caller's wait for memory to come back.
pub struct Wait {
    patience: Duration,
    began: Instant,
    /// None before the first.
    pause: Option<Duration>,
}

impl Wait {
    pub fn new(patience: Duration) -> Self {
        Self { patience, began: Instant::now(), pause: None }
    }

    fn left(&self) -> Duration {
        self.patience.saturating_sub(self.began.elapsed())
    }

    /// Returns when it is time to look again, or false at once if the patience is spent.
    pub fn pause(&mut self, pool: &Central) -> bool {
        let left = self.left();
        if left.is_zero() && self.pause.is_some() {
            return false;
        }
        let mut state = lock(&pool.state);
        state.waits += u64::from(self.pause.is_none());
        let pause = self.pause.map_or(PAUSES[0], |last| (last * 2).min(PAUSES[1]));
        self.pause = Some(pause);
        drop(pool.wait(state, pause.min(left)));
        true
    }
}

/// How much a search has disturbed the devices.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Effort {
    None,
    /// The pool can grow instead.
    Light,
    Utmost,
}

impl Central {
    /// Takes a block, and stocks `cache` with more. In a shortage it tries until the `timeout`.
    pub fn take(
        self: &Arc<Self>,
        request: Request,
        cache: Option<&Cache>,
        timeout: Option<Duration>,
    ) -> Result<Block, Error> {
        let mut wait = Wait::new(timeout.unwrap_or(FENCE_PATIENCE));
        let (mut state, block, pinned) = loop {
            let error = match self.find(request, wait.left()) {
                Ok(found) => break found,
                Err(error) => error,
            };
            let Some(timeout) = timeout.filter(|it| !it.is_zero() && self.may_end(&error, request))
            else {
                return Err(error);
            };
            if !wait.pause(self) {
                return Err(Error::new(
                    error.kind(),
                    format!("timed out after {timeout:?}: {error}"),
                ));
            }
        };
        *(if pinned { &mut state.misses } else { &mut state.hits }) += 1;
        if let Some((cache, class)) = cache.zip(size::class(request.size)) {
            self.stock(&mut state, cache, class);
        }
        // A fence that starts at half-way has usually passed before the blocks are needed.
        if self.quarantine.bytes() >= state.space.free().max(WORTH_A_FENCE) {
            state = self.start_fence(state);
        }
        self.keep_ready(state, request);
        Ok(block)
    }

    /// Makes sure that one run is free for `request`, and keeps that much from decaying.
    pub fn reserve(self: &Arc<Self>, request: Request) -> Result<(), Error> {
        let (mut state, block, _) = self.find(request, FENCE_PATIENCE)?;
        let used = state.space.total() - state.space.free();
        state.budget.reserved = state.budget.reserved.max(used);
        state.give([block]);
        self.note_free(state);
        Ok(())
    }

    /// Whether buffers that come back, to this pool or another, could end a shortage.
    pub fn may_end(&self, error: &Error, request: Request) -> bool {
        match error.kind() {
            ErrorKind::Exhausted => true,
            ErrorKind::LockLimit => request.least <= host::lock_limit(),
            ErrorKind::OutOfMemory => request.least <= lock(&self.state).space.total(),
            _ => false,
        }
    }

    /// Looks in the free space, behind the streams, in every cache and in the quarantine, and only
    /// then pins, which it tells. It waits for fences for at most `patience`.
    fn find(
        self: &Arc<Self>,
        request: Request,
        patience: Duration,
    ) -> Result<(Locked<'_>, Block, bool), Error> {
        let (size, began) = (request.size, Instant::now());
        let (mut state, mut pinned) = (lock(&self.state), false);
        if self.should_pin_apart(&state, size) {
            (state, pinned) = self.pin_apart(state);
        }
        let (mut effort, mut was_refused, mut may_fence) = (Effort::None, false, false);
        let block = loop {
            if let Some(block) = self.carve(&mut state, size) {
                break block;
            }
            let is_full = was_refused || state.room(request.max) < request.least;
            let needed = if is_full { Effort::Utmost } else { Effort::Light };
            if effort < needed {
                (effort, may_fence) = (needed, true);
                drop(state);
                match effort {
                    Effort::Utmost => self.reclaim(Reach::Everything, EVENT_GRACE),
                    _ if size > LARGEST_CACHED => self.reclaim(Reach::Sealable, Duration::ZERO),
                    _ => self.reclaim(Reach::Backlogs, Duration::ZERO),
                }
                state = lock(&self.state);
                continue;
            }
            state.raid(true);
            if let Some(block) = self.carve(&mut state, size) {
                break block;
            }
            if may_fence && let Some(worth) = self.worth_of_fence(&state, request, effort) {
                let deadline = began + worth.min(patience);
                (state, may_fence) = self.await_fence(state, deadline);
                may_fence &= Instant::now() < deadline;
                continue;
            }
            match self.make_room(state, request) {
                Ok((locked, grew)) => (state, pinned) = (locked, pinned || grew),
                Err(error) if error.is_shortage() && effort < Effort::Utmost => {
                    (state, was_refused) = (lock(&self.state), true);
                }
                Err(error) => return Err(error),
            }
        };
        if pinned {
            state = self.start_upkeep(self.drop_outgrown(state, size));
        }
        Ok((state, block, pinned))
    }

    /// How long to wait for a fence, if one could serve `request`.
    fn worth_of_fence(&self, state: &State, request: Request, effort: Effort) -> Option<Duration> {
        let held = self.quarantine.bytes();
        if effort == Effort::Utmost {
            let within_reach = held + state.space.free() + state.room(request.max);
            return (held > 0 && within_reach >= request.size).then_some(FENCE_PATIENCE);
        }
        let pinning = Duration::from_micros((held / PINNING_SPEED) as u64);
        (held >= request.size.max(WORTH_A_FENCE)).then_some(pinning)
    }

    fn carve(self: &Arc<Self>, state: &mut State, size: usize) -> Option<Block> {
        let (start, region) = state.space.take(size)?;
        Some(Box::new(Header::new(start, size, region.node, self.clone())))
    }

    /// Fills some of a stack that has run dry, so that the lock is taken once for many blocks.
    fn stock(self: &Arc<Self>, state: &mut State, cache: &Cache, class: usize) {
        let size = size::of_class(class);
        let blocks = (1..STOCK.min(cache::depth(size) / 2)).map_while(|_| self.carve(state, size));
        // In reverse, so that they are handed out in the order of their addresses.
        for block in blocks.collect::<Vec<_>>().into_iter().rev() {
            if let Pushed::Full(block) = cache.shelf.push(class, block) {
                state.give([block]);
            }
        }
    }
}
