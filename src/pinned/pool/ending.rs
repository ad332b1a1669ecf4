//! Trimming a pool, and its end, which its buffers and transfers may outlive.

use super::central::{Block, Central, Drain, PAUSES, Upkeep, in_background};
use super::fence::EVENT_GRACE;
use super::shelf::Shelf;
use super::space::Space;
use crate::pinned::backend::region::{Pinner, Region};
use crate::pinned::lanes::routes::Reach;
use crate::pinned::sync::lock;
use std::mem::{self, ManuallyDrop};
use std::sync::Arc;
use std::time::Duration;

impl Central {
    /// Unpins all that is free.
    pub fn trim(&self) {
        self.reclaim(Reach::Everything, EVENT_GRACE);
        self.fence_here();
        let mut state = lock(&self.state);
        while state.budget.in_transit > 0 {
            state = self.wait(state, PAUSES[1]);
        }
        state.budget.reserved = 0;
        state.raid(true);
        self.unpin_spare(state);
        // It has probably nothing left to do.
        if let Upkeep::Running(thread) = &lock(&self.state).upkeep {
            thread.unpark();
        }
    }

    /// Runs when the last handle is dropped.
    pub fn close(self: &Arc<Self>) {
        self.closing.close();
        let mut state = lock(&self.state);
        state.raid(true);
        let caches = state.caches.clone();
        let blocks_are_out = state.space.free() < state.space.total();
        drop(state);
        Shelf::close(caches.iter().map(|cache| &cache.shelf), blocks_are_out);
        self.trim();
        self.drain_if_closed();
        let state = lock(&self.state);
        if state.space.total() + state.budget.in_transit == 0 {
            drop(state);
            // This thread may wait, and the one that drops the last reference may not.
            let remains = (mem::take(&mut *lock(&self.belongings)), self.pinner.retire());
            drop(remains);
        }
    }

    /// Holds a block back until the next fence. It neither waits nor calls the device.
    pub fn set_aside(block: Block) {
        let pool = block.pool.clone();
        pool.quarantine.admit(block);
        pool.drain_if_closed();
    }

    /// Sees to blocks that wait for a device when nobody will allocate, and so look, again.
    pub fn drain_if_closed(self: &Arc<Self>) {
        if !self.closing.is_closed() || self.pending() == 0 {
            return;
        }
        let pool = self.clone();
        let drain = move || {
            while pool.next_round() {
                pool.reclaim(Reach::Everything, Duration::MAX);
                pool.trim();
            }
        };
        let before = mem::replace(&mut lock(&self.state).drain, Drain::Behind);
        if before == Drain::Absent && !in_background(drain) {
            lock(&self.state).drain = Drain::Absent;
        }
    }

    fn next_round(&self) -> bool {
        let drain = &mut lock(&self.state).drain;
        *drain = if *drain == Drain::Behind { Drain::Running } else { Drain::Absent };
        *drain == Drain::Running
    }
}

impl Drop for Central {
    /// The last buffer's drop can lead here, and must not wait for the device: a thread does that.
    fn drop(&mut self) {
        let Ok(state) = self.state.get_mut() else {
            return;
        };
        let space = mem::replace(&mut state.space, Space::new(self.limits.page));
        let Some(backend) = self.pinner.retire() else {
            return dismantle(space, &self.pinner);
        };
        let belongings = mem::take(&mut self.belongings);
        // If there is no thread to be had, these are leaked.
        let remains = ManuallyDrop::new((space, backend, belongings));
        in_background(move || {
            let (space, backend, _belongings) = ManuallyDrop::into_inner(remains);
            dismantle(space, &Pinner::new(Some(backend), None));
        });
    }
}

/// Unpins the free regions of a pool that has gone. Any other may be in use, and stays mapped.
fn dismantle(space: Space<Arc<Region>>, pinner: &Pinner) {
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
