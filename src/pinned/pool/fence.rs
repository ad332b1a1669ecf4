//! Taking back what devices have done with: from the lanes, and from the quarantine by a fence.
//!
//! A fence waits for all of the device's work. So one serves every block that has gathered, and it
//! runs on a thread of its own, which lets an allocation give up on it and pin instead.

use super::central::{Block, Central, Fence, Locked, PAUSES, in_background};
use crate::pinned::lanes::lane::Awaiting;
use crate::pinned::lanes::routes::Reach;
use crate::pinned::sync::lock;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

/// An event takes some microseconds to complete even on an idle stream, and the pool may only just
/// have recorded it. It allows this long before it concludes that the work is not done.
pub const EVENT_GRACE: Duration = Duration::from_micros(200);

/// The same for a fence, which takes a millisecond on an idle GPU once its thread has a core.
const FENCE_GRACE: Duration = Duration::from_millis(10);

/// Less than this is not worth a fence while the pool can grow.
pub const WORTH_A_FENCE: usize = 1 << 20;

impl Central {
    /// Takes back from the lanes what the devices have done with, or will have within `time`.
    pub fn reclaim(&self, reach: Reach, time: Duration) {
        let quarantine = self.pinner.has_fence.then_some(&self.quarantine);
        let (began, mut pause) = (Instant::now(), PAUSES[0]);
        while self.routes.reclaim(reach, quarantine, |blocks| self.give(blocks)) == Awaiting::Device
            && began.elapsed() < time
        {
            thread::sleep(pause);
            pause = (pause * 2).min(PAUSES[1]);
        }
    }

    /// Has another thread clear the quarantine, unless one is at it.
    pub(super) fn start_fence<'a>(self: &'a Arc<Self>, mut state: Locked<'a>) -> Locked<'a> {
        if matches!(state.fence, Fence::RunningSince(_)) {
            return state;
        }
        state.fence = Fence::RunningSince(Instant::now());
        drop(state);
        let pool = self.clone();
        // Without a thread, the caller waits as it would have in `cudaFreeHost`.
        if !in_background(move || pool.run_fence()) {
            self.run_fence();
        }
        lock(&self.state)
    }

    /// Waits for a fence, until `deadline` or the end of its grace, and tells whether it passed.
    pub(super) fn await_fence<'a>(
        self: &'a Arc<Self>,
        state: Locked<'a>,
        deadline: Instant,
    ) -> (Locked<'a>, bool) {
        let mut state = self.start_fence(state);
        let awaited = state.fence;
        while let Fence::RunningSince(began) = state.fence
            && state.fence == awaited
        {
            let left = deadline.max(began + FENCE_GRACE).saturating_duration_since(Instant::now());
            if left.is_zero() {
                return (state, false);
            }
            state = self.wait(state, left);
        }
        let passed = state.fence != Fence::Failed;
        (state, passed)
    }

    /// Clears the quarantine on this thread.
    pub(super) fn fence_here(&self) {
        let mut state = lock(&self.state);
        while matches!(state.fence, Fence::RunningSince(_)) {
            state = self.wait(state, PAUSES[1]);
        }
        if self.quarantine.bytes() > 0 {
            state.fence = Fence::RunningSince(Instant::now());
            drop(state);
            self.run_fence();
        }
    }

    fn run_fence(&self) {
        // Under the lock, since `fork` takes the blocks out for a moment too.
        let state = lock(&self.state);
        let mut blocks = self.quarantine.take_all();
        drop(state);
        let finish = |block: &mut Block| block.uses.finish();
        let passed = blocks.iter_mut().try_for_each(finish).and_then(|()| self.pinner.fence());
        // In the order of their addresses, most blocks join the run before them.
        blocks.sort_unstable_by_key(|block| block.start);
        let mut state = lock(&self.state);
        state.fence = if passed.is_ok() { Fence::Passed } else { Fence::Failed };
        match passed {
            Ok(()) => self.quarantine.discharge(blocks, |blocks| state.give(blocks)),
            Err(_) => self.quarantine.put_back(blocks),
        }
        self.announce(&state);
    }
}
