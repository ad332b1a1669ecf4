//! The thread that gives a pool's idle memory back: slowly as a rule, and at once in a shortage.
//!
//! It lives while an `mlock` pool has free memory, so a program that holds all its buffers, or has
//! trimmed, has no thread of ours. A back end's memory comes free unannounced, so its pool has the
//! thread while anything is pinned.

use super::central::{Central, Locked, State, Upkeep, in_background};
use super::decay::{self, Decay};
use super::fence::WORTH_A_FENCE;
use super::space::SMALLEST_CUT;
use crate::pinned::backend::host;
use crate::pinned::lanes::routes::Reach;
use crate::pinned::sync::lock;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

/// The least and the most time between two looks. Asking whether the system is short reads
/// a few files, and is done no more often than the latter.
const INTERVALS: [Duration; 2] = [Duration::from_millis(5), Duration::from_millis(200)];

/// One of these threads, which must not keep a process alive whose own have all ended.
struct Running;

/// How many there are, below the fork generation that they were counted in.
static RUNNING: AtomicU64 = AtomicU64::new(0);

impl Running {
    fn begin() -> Self {
        RUNNING.fetch_max(u64::from(host::generation()) << u32::BITS, Relaxed);
        RUNNING.fetch_add(1, Relaxed);
        Self
    }

    fn is_alone(&self) -> bool {
        host::is_deserted(RUNNING.load(Relaxed) as u32 as usize)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        RUNNING.fetch_sub(1, Relaxed);
    }
}

impl Central {
    /// Starts the thread, if there is work for one. Should that fail, the next free tries again.
    pub(super) fn start_upkeep<'a>(&'a self, mut state: Locked<'a>) -> Locked<'a> {
        let (Some(time), Upkeep::Absent) = (self.decay, &state.upkeep) else {
            return state;
        };
        if !self.needs_upkeep(&state, 0) {
            return state;
        }
        let Some(pool) = self.this.upgrade() else { return state };
        state.upkeep = Upkeep::Starting;
        drop(state);
        let started = in_background(move || pool.keep_up(time));
        let mut state = lock(&self.state);
        if !started {
            state.upkeep = Upkeep::Absent;
        }
        state
    }

    /// Whether anything could be given back, with `elsewhere` idle bytes outside the free space.
    fn needs_upkeep(&self, state: &State, elsewhere: usize) -> bool {
        let (total, idle) = (state.space.total(), state.space.free() + elsewhere);
        let is_worthwhile = !self.pinner.is_mlock || idle >= SMALLEST_CUT.min(total);
        total > 0 && is_worthwhile && !self.closing.is_closed()
    }

    fn keep_up(self: &Arc<Self>, time: Duration) {
        let running = Running::begin();
        let mut state = lock(&self.state);
        state.upkeep = Upkeep::Running(thread::current());
        let (mut decay, mut looked) = (Decay::new(time, state.space.total()), Instant::now());
        let mut asked = looked;
        let cached = |state: &State| state.caches.iter().map(|cache| cache.bytes()).sum();
        while self.needs_upkeep(&state, cached(&state)) {
            drop(state);
            thread::park_timeout(decay.period.clamp(INTERVALS[0], INTERVALS[1]));
            let step = looked.elapsed();
            looked += step;
            let is_due = looked - asked >= INTERVALS[1];
            let (is_short, is_last) = (is_due && host::is_short(), is_due && running.is_alone());
            asked = if is_due { looked } else { asked };
            state = lock(&self.state);
            if is_last {
                break;
            }
            state.budget.is_short = is_short || (state.budget.is_short && !is_due);
            let peak = state.space.take_peak();
            let needed = decay.advance(step, peak).filter(|_| time != Duration::MAX);
            if self.closing.is_closed() || (needed.is_none() && !is_short) {
                continue;
            }
            let used = state.space.total() - state.space.free();
            let keep = match needed {
                Some(needed) if !is_short => decay::keep(needed, used)
                    .max(used + self.limits.target)
                    .max(state.budget.reserved),
                // What is in circulation stays even now, or it would be pinned again at once.
                _ => peak,
            };
            state = self.gather_idle(self.shrink_to(state, keep));
        }
        (state.upkeep, state.budget.is_short) = (Upkeep::Absent, false);
    }

    /// Unpins down to `keep` bytes. The largest parts stay, since any request fits in those.
    fn shrink_to<'a>(&'a self, state: Locked<'a>, keep: usize) -> Locked<'a> {
        let mut surplus = state.space.total().saturating_sub(keep);
        let mut parts = Vec::new();
        for mut part in self.spare(&state, usize::MAX).into_iter().rev() {
            if part.len() > surplus && self.pinner.is_mlock && surplus >= SMALLEST_CUT {
                part.start = (part.end - surplus).next_multiple_of(self.limits.page);
            }
            if part.len() <= surplus {
                surplus -= part.len();
                parts.push(part);
            }
        }
        match parts.is_empty() {
            true => state,
            false => self.unpin(state, parts).unwrap_or_else(|_| lock(&self.state)),
        }
    }

    /// Moves what only looks used to the free space, where the next look can tell if it is idle.
    fn gather_idle<'a>(self: &'a Arc<Self>, state: Locked<'a>) -> Locked<'a> {
        drop(state);
        self.reclaim(Reach::Sealable, Duration::ZERO);
        let mut state = lock(&self.state);
        // Even a small block can be all that keeps a large region pinned.
        let held = self.quarantine.bytes();
        if held > 0 && held + state.space.free() >= WORTH_A_FENCE {
            state = self.start_fence(state);
        }
        state.raid(true);
        state.space.take_peak();
        state
    }
}
