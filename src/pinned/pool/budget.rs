//! When a pool pins more, and when it unpins.
//!
//! Bytes are counted against the maximum before they are pinned and until they are unpinned, and
//! the lock is let go in between. Unpinning can wait for the device, so a back end does it only when
//! asked to, or when there is no other way to serve a request.

use super::central::{Central, Locked, PAUSES, State, in_background};
use super::size::{self, LARGEST_CACHED, SMALLEST_REGION};
use super::space::Space;
use crate::pinned::backend::region::{Pinner, Region};
use crate::pinned::error::{Bytes, Error, ErrorKind, bail};
use crate::pinned::sync::lock;
use std::mem::{self, ManuallyDrop};
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;

/// Sizes that differ by less than one part in this many have no need of a region each.
const NEARLY_EQUAL: usize = 8;

/// The sizes that the builder was given, in whole pages.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub initial: usize,
    pub max: usize,
    pub low: usize,
    pub target: usize,
}

impl Limits {
    /// The size of the block for `len` bytes, if it can ever fit.
    pub(in crate::pinned) fn block_size(&self, len: usize, page: usize) -> Result<usize, Error> {
        match size::block(len, page) {
            Some(size) if size <= self.max => Ok(size),
            _ => bail!(
                Exhausted,
                "{} is more than the pinned pool's maximum of {}; raise `max_size`",
                Bytes(len),
                Bytes(self.max),
            ),
        }
    }
}

#[derive(Default)]
pub struct Budget {
    /// Bytes that are being pinned or unpinned, and are not in the space.
    in_transit: usize,
    /// How many of the regions being pinned will have room for other threads' requests.
    shared_in_transit: usize,
    /// Whether the initial size has been tried.
    started: bool,
    /// Whether a region that was not made for one large block has been pinned since the last
    /// unpinning.
    has_shared_region: bool,
    /// Whether pinning up to the target has failed since the last unpinning.
    target_refused: bool,
}

impl Budget {
    pub fn is_changing(&self) -> bool {
        self.in_transit > 0
    }
}

/// A region that has been counted against the maximum and is yet to be pinned.
#[derive(Clone, Copy)]
struct Claim {
    len: usize,
    shared: bool,
}

impl State {
    fn claim(&mut self, len: usize, shared: bool) -> Claim {
        self.budget.in_transit += len;
        self.budget.shared_in_transit += usize::from(shared);
        Claim { len, shared }
    }
}

impl Central {
    pub(in crate::pinned) fn room(&self, state: &State) -> usize {
        self.limits.max - state.space.total() - state.budget.in_transit
    }

    /// Takes one step towards a free run of `size`, and tells whether that step pinned a region.
    pub(in crate::pinned) fn make_room<'a>(
        &'a self,
        mut state: Locked<'a>,
        size: usize,
    ) -> Result<(Locked<'a>, bool), Error> {
        let (least, room) = (size.next_multiple_of(self.page), self.room(&state));
        let mut wanted = size::region(size, self.page);
        let others_may_help = match room < least {
            true => state.budget.is_changing(),
            false => state.budget.shared_in_transit > 0 && size < self.largest_shared(),
        };
        if others_may_help {
            return Ok((self.wait(state, PAUSES[1]), false));
        }
        if room < least {
            let spare = self.spare(&state, least - room);
            if spare.iter().map(Range::len).sum::<usize>() < least - room {
                return Err(self.exhausted(state, size));
            }
            return Ok((self.unpin(state, spare)?, false));
        }
        if !mem::replace(&mut state.budget.started, true) {
            wanted = wanted.max(self.limits.initial);
        }
        // The system may refuse what we would like, and yet grant what we need.
        let mut len = wanted.min(room);
        let refusal = loop {
            let claim = state.claim(len, len / 2 >= size);
            drop(state);
            let pinned;
            (state, pinned) = self.pin(claim, || self.pinner.choose_node());
            match pinned {
                Ok(()) => return Ok((state, true)),
                Err(_) if len > least => len = least,
                Err(refusal) => break refusal,
            }
        };
        // Its limit, too, is one at which free regions are traded.
        state.raid(true);
        match self.spare(&state, least) {
            spare if spare.is_empty() => Err(refusal),
            spare => Ok((self.unpin(state, spare).map_err(|_| refusal)?, false)),
        }
    }

    /// The largest region that is pinned for more than one block.
    fn largest_shared(&self) -> usize {
        SMALLEST_REGION.max(self.limits.initial).max(self.limits.target)
    }

    /// Whether a small block would have to settle in a large block's region. A back end unpins
    /// whole regions only, so it would keep all of that from being traded or trimmed.
    pub(in crate::pinned) fn should_pin_apart(&self, state: &State, size: usize) -> bool {
        size <= LARGEST_CACHED
            && !self.pinner.is_mlock()
            && !state.budget.has_shared_region
            && state.budget.shared_in_transit == 0
            && state.space.free() > SMALLEST_REGION
            && self.room(state) >= SMALLEST_REGION
    }

    /// Pins a region for small blocks, and tells whether that worked.
    pub(in crate::pinned) fn pin_apart<'a>(&'a self, mut state: Locked<'a>) -> (Locked<'a>, bool) {
        state.budget.has_shared_region = true;
        let claim = state.claim(SMALLEST_REGION, true);
        drop(state);
        let (state, pinned) = self.pin(claim, || self.pinner.choose_node());
        (state, pinned.is_ok())
    }

    /// Unpins one free part that a new region for `size` has made redundant, so that requests that
    /// creep upwards do not leave a region behind at each step. Only `mlock` can do that unasked.
    pub(in crate::pinned) fn drop_outgrown<'a>(
        &'a self,
        state: Locked<'a>,
        size: usize,
    ) -> Locked<'a> {
        if !self.pinner.is_mlock() || size <= SMALLEST_REGION {
            return state;
        }
        let nearly = size - size / NEARLY_EQUAL..size;
        let mut spare = state.space.spare(true).into_iter();
        match spare.find(|part| nearly.contains(&part.len())) {
            Some(part) => self.unpin(state, vec![part]).unwrap_or_else(|_| lock(&self.state)),
            None => state,
        }
    }

    /// Has another thread pin up to the target, if less than the low mark is free.
    pub(in crate::pinned) fn keep_ready(self: &Arc<Self>, mut state: Locked<'_>) {
        let (free, budget) = (state.space.free(), &state.budget);
        if free >= self.limits.low || budget.shared_in_transit > 0 || budget.target_refused {
            return;
        }
        let len = (self.limits.target - free).next_multiple_of(SMALLEST_REGION);
        let len = len.min(self.room(&state));
        if len == 0 {
            return;
        }
        let claim = state.claim(len, true);
        drop(state);
        let node = guarded(|| Ok(self.pinner.choose_node())).unwrap_or(None);
        let pool = self.clone();
        let refill = move || {
            let (mut state, pinned) = pool.pin(claim, || node);
            state.budget.target_refused = pinned.is_err();
        };
        if !in_background(refill) {
            self.settle(claim).budget.target_refused = true;
        }
    }

    /// Pins what was claimed, and returns with the lock held so that the caller is served first.
    fn pin(
        &self,
        claim: Claim,
        node: impl FnOnce() -> Option<u32>,
    ) -> (Locked<'_>, Result<(), Error>) {
        let region = guarded(|| self.pinner.pin(claim.len, node()));
        let mut state = self.settle(claim);
        let pinned = region.map(|region| {
            state.budget.has_shared_region |= claim.shared;
            state.space.add(region.range(), region);
        });
        (state, pinned)
    }

    fn settle(&self, claim: Claim) -> Locked<'_> {
        let mut state = lock(&self.state);
        state.budget.in_transit -= claim.len;
        state.budget.shared_in_transit -= usize::from(claim.shared);
        self.announce(&state);
        state
    }

    /// Free parts that make up `enough` bytes, or all that there are.
    fn spare(&self, state: &State, enough: usize) -> Vec<Range<usize>> {
        let mut parts = state.space.spare(self.pinner.is_mlock());
        let mut missing = enough;
        parts.retain(|part| {
            let needed = missing > 0;
            missing = missing.saturating_sub(part.len());
            needed
        });
        parts
    }

    /// Unpins all of the free space that can be. What the back end refuses stays in the pool.
    pub(in crate::pinned) fn unpin_spare<'a>(&'a self, state: Locked<'a>) {
        let spare = self.spare(&state, usize::MAX);
        drop(self.unpin(state, spare));
    }

    fn unpin<'a>(
        &'a self,
        mut state: Locked<'a>,
        parts: Vec<Range<usize>>,
    ) -> Result<Locked<'a>, Error> {
        let bytes: usize = parts.iter().map(Range::len).sum();
        let remove = |part: Range<usize>| (state.space.remove(part.clone()), part);
        let mut parts: Vec<_> = parts.into_iter().map(remove).collect();
        state.budget.in_transit += bytes;
        drop(state);
        let mut refusal = None;
        parts.retain(|(region, part)| {
            // SAFETY: `Space::spare` named the part, and it has left the space.
            let unpinned = guarded(|| unsafe { self.pinner.unpin(region, part.clone()) });
            unpinned.map_err(|error| refusal = Some(error)).is_err()
        });
        let mut state = self.settle(Claim { len: bytes, shared: false });
        parts.into_iter().for_each(|(region, part)| state.space.add(part, region));
        state.budget.has_shared_region &= bytes == 0;
        state.budget.target_refused = false;
        refusal.map_or(Ok(state), Err)
    }

    fn exhausted(&self, state: Locked<'_>, size: usize) -> Error {
        let (pinned, free) = (state.space.total(), state.space.free());
        drop(state);
        let pending = self.routes.pending().min(pinned - free);
        let message = format!(
            "the pinned pool has no room for {}: its maximum is {}, with {} in use, {} waiting \
             behind streams and {} free in smaller pieces; drop buffers, wait with \
             `alloc_timeout` or raise `max_size`",
            Bytes(size),
            Bytes(self.limits.max),
            Bytes(pinned - free - pending),
            Bytes(pending),
            Bytes(free),
        );
        Error::new(ErrorKind::Exhausted, message)
    }
}

/// Unpins the free regions of a pool that has gone. Any other may be in use, and stays mapped.
pub(in crate::pinned) fn dismantle(space: Space<Arc<Region>>, pinner: &Pinner) {
    let mut space = ManuallyDrop::new(space);
    for part in space.spare(false) {
        let region = ManuallyDrop::new(space.remove(part.clone()));
        // SAFETY: `Space::spare` named the part, and it has left the space.
        if unsafe { pinner.unpin(&region, part) }.is_ok() {
            drop(ManuallyDrop::into_inner(region));
        }
    }
    if space.total() == 0 {
        drop(ManuallyDrop::into_inner(space));
    }
}

/// Turns a back end's panic into an error, since other threads wait for what is in transit.
fn guarded<T>(call: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
    panic::catch_unwind(AssertUnwindSafe(call))
        .unwrap_or_else(|_| bail!(Device, "the pinned pool's back end panicked"))
}
