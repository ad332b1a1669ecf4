//! When a pool pins more, and when it unpins.
//!
//! Bytes are counted against the maximum before they are pinned and until they are unpinned, and
//! the lock is let go in between. Unpinning can wait for the device, so a back end does it only when
//! asked to, or when there is no other way to serve a request.

use super::central::{Block, Central, Locked, PAUSES, State, in_background};
use super::limits::Request;
use super::size::{self, LARGEST_CACHED, SMALLEST_REGION};
use crate::pinned::backend::host::{self, Sources};
use crate::pinned::error::{Bytes, Error, ErrorKind};
use crate::pinned::sync::lock;
use std::mem;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// Sizes that differ by less than one part in this many have no need of a region each.
const NEARLY_EQUAL: usize = 8;

/// A region that has been counted against the maximum and is yet to be pinned.
#[derive(Clone, Copy)]
struct Claim {
    len: usize,
    shared: bool,
}

impl State {
    /// The bytes that count against the maximum.
    fn charged(&self) -> usize {
        self.space.total() + self.budget.in_transit
    }

    /// How much more can be pinned under `max`.
    pub fn room(&self, max: usize) -> usize {
        max.saturating_sub(self.charged())
    }

    fn claim(&mut self, len: usize, shared: bool) -> Claim {
        self.budget.in_transit += len;
        self.budget.shared_in_transit += usize::from(shared);
        Claim { len, shared }
    }
}

impl Central {
    /// Returns blocks to the free space. The iterator runs under the lock.
    pub fn give(&self, blocks: impl IntoIterator<Item = Block>) {
        let mut state = lock(&self.state);
        state.give(blocks);
        self.note_free(state);
    }

    /// Acts on there being more that can be allocated or unpinned.
    pub fn note_free<'a>(&'a self, state: Locked<'a>) {
        self.announce(&state);
        if self.pinner.is_mlock && self.closing.is_closed() {
            self.unpin_spare(state);
        } else {
            drop(self.start_upkeep(state));
        }
    }

    /// Takes one step towards a run that is free for `request`, and tells if it pinned a region.
    pub(super) fn make_room<'a>(
        &'a self,
        mut state: Locked<'a>,
        request: Request,
    ) -> Result<(Locked<'a>, bool), Error> {
        let Request { size, least, max, .. } = request;
        let lack = (state.charged() + least).saturating_sub(max);
        let others_may_help = match lack {
            0 => state.budget.shared_in_transit > 0 && size < self.largest_shared(),
            _ => state.budget.in_transit > 0,
        };
        if others_may_help {
            return Ok((self.wait(state, PAUSES[1]), false));
        }
        if lack > 0 {
            let spare = self.spare(&state, lack);
            if spare.iter().map(Range::len).sum::<usize>() < lack {
                return Err(self.exhausted(state, request));
            }
            return Ok((self.unpin(state, spare)?, false));
        }
        let mut wanted = size::region(size, self.limits.page);
        if !mem::replace(&mut state.budget.started, true) {
            wanted = wanted.max(self.limits.initial);
            state.budget.reserved = state.budget.reserved.max(self.limits.initial);
        }
        // The system may refuse what we would like, and yet grant what we need.
        let mut len = self.fit(&state, wanted, request);
        let refusal = loop {
            let claim = state.claim(len, len / 2 >= size);
            drop(state);
            let pinned;
            (state, pinned) = self.pin(claim, &self.pinner.choose_nodes());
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

    /// As much of `wanted` as costs no block's room, under the maximum or under `ulimit -l`.
    fn fit(&self, state: &State, wanted: usize, request: Request) -> usize {
        let room = state.room(request.max);
        let lockable = self.pinner.is_mlock.then(|| state.room(host::lock_limit()));
        // A process that may pass `ulimit -l` still gets what it wants.
        let lockable = lockable.filter(|&lockable| lockable >= wanted).unwrap_or(room);
        self.limits.fit(wanted, request, room.min(lockable))
    }

    /// The largest region that is pinned for more than one block.
    fn largest_shared(&self) -> usize {
        SMALLEST_REGION.max(self.limits.initial).max(self.limits.target)
    }

    /// Whether a small block would have to settle in a large block's region. A back end unpins
    /// whole regions only, so it would keep all of that from being traded or trimmed.
    pub(super) fn should_pin_apart(&self, state: &State, size: usize) -> bool {
        size <= LARGEST_CACHED
            && !self.pinner.is_mlock
            && !state.budget.has_shared_region
            && state.budget.shared_in_transit == 0
            && state.budget.reserved == 0
            && state.space.free() > SMALLEST_REGION
            && state.room(self.limits.max) >= SMALLEST_REGION
    }

    /// Pins a region for small blocks, and tells whether that worked.
    pub(super) fn pin_apart<'a>(&'a self, mut state: Locked<'a>) -> (Locked<'a>, bool) {
        state.budget.has_shared_region = true;
        let claim = state.claim(SMALLEST_REGION, true);
        drop(state);
        let (state, pinned) = self.pin(claim, &self.pinner.choose_nodes());
        (state, pinned.is_ok())
    }

    /// Unpins one free part that a new region for `size` has made redundant, so that requests that
    /// creep upwards do not leave a region behind at each step. Only `mlock` can do that unasked.
    pub(super) fn drop_outgrown<'a>(&'a self, state: Locked<'a>, size: usize) -> Locked<'a> {
        if !self.pinner.is_mlock || size <= SMALLEST_REGION {
            return state;
        }
        let nearly = size - size / NEARLY_EQUAL..size;
        match self.spare(&state, usize::MAX).into_iter().find(|part| nearly.contains(&part.len())) {
            Some(part) => self.unpin(state, vec![part]).unwrap_or_else(|_| lock(&self.state)),
            None => state,
        }
    }

    /// Has another thread pin up to the target, if less than the low mark is free.
    pub(super) fn keep_ready(self: &Arc<Self>, mut state: Locked<'_>, request: Request) {
        let (free, budget) = (state.space.free(), &state.budget);
        let is_held_back = budget.shared_in_transit > 0 || budget.target_refused || budget.is_short;
        if free >= self.limits.low || is_held_back {
            return;
        }
        let wanted = (self.limits.target - free).next_multiple_of(SMALLEST_REGION);
        let len = self.fit(&state, wanted, request);
        if len == 0 {
            return;
        }
        let claim = state.claim(len, true);
        drop(state);
        let (pool, sources) = (self.clone(), self.pinner.choose_nodes());
        let refill = move || {
            let (mut state, pinned) = pool.pin(claim, &sources);
            state.budget.target_refused = pinned.is_err();
            pool.note_free(state);
        };
        if !in_background(refill) {
            self.settle(claim).budget.target_refused = true;
        }
    }

    /// Pins what was claimed, and returns with the lock held so that the caller is served first.
    fn pin(&self, claim: Claim, sources: &Sources) -> (Locked<'_>, Result<(), Error>) {
        let region = self.pinner.pin(claim.len, sources);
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

    /// Parts that can be unpinned, the largest first: `enough` bytes, or all that there are.
    pub(super) fn spare(&self, state: &State, enough: usize) -> Vec<Range<usize>> {
        let mut parts = state.space.spare(self.pinner.is_mlock);
        parts.retain(|part| state.space.region_at(part.start).1.holds.load(Relaxed) == 0);
        let mut missing = enough;
        parts.retain(|part| {
            let needed = missing > 0;
            missing = missing.saturating_sub(part.len());
            needed
        });
        parts
    }

    /// Unpins all of the free space that can be. What the back end refuses stays in the pool.
    pub(super) fn unpin_spare<'a>(&'a self, state: Locked<'a>) {
        let spare = self.spare(&state, usize::MAX);
        drop(self.unpin(state, spare));
    }

    pub(super) fn unpin<'a>(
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
            let unpinned = unsafe { self.pinner.unpin(region, part.clone()) };
            unpinned.map_err(|error| refusal = Some(error)).is_err()
        });
        let mut state = self.settle(Claim { len: bytes, shared: false });
        parts.into_iter().for_each(|(region, part)| state.space.add(part, region));
        state.budget.has_shared_region &= bytes == 0;
        state.budget.target_refused = false;
        refusal.map_or(Ok(state), Err)
    }

    fn exhausted(&self, state: Locked<'_>, Request { size, max, .. }: Request) -> Error {
        let (pinned, free) = (state.space.total(), state.space.free());
        drop(state);
        let pending = self.pending().min(pinned - free);
        let message = format!(
            "the pinned pool has no room for {}: its maximum is {}, with {} in use, {} waiting \
             behind streams, {} free in smaller pieces and {} not pinned; drop buffers, wait with \
             `alloc_timeout` or raise `max_size`",
            Bytes(size),
            Bytes(max.max(pinned)),
            Bytes(pinned - free - pending),
            Bytes(pending),
            Bytes(free),
            Bytes(max.saturating_sub(pinned)),
        );
        Error::new(ErrorKind::Exhausted, message)
    }
}
