//! The most that a level has reached, which anyone may start afresh while others raise the level.

use crate::sys::sync::AtomicUsize;
use crate::sys::sync::Ordering::{AcqRel, Relaxed};

/// All zeroes has seen nothing.
pub struct Peak(AtomicUsize);

impl Peak {
    pub const fn new() -> Self {
        Self(AtomicUsize::new(0))
    }

    pub fn get(&self) -> usize {
        self.0.load(Relaxed)
    }

    /// Follows a rise of the level, to this.
    pub fn note(&self, level: usize) {
        self.0.fetch_max(level, AcqRel);
    }

    /// Starts again from the present `level`, and returns the peak so far. A rise whose note this wipes
    /// out shows in the level, which is so read afterwards.
    pub fn reset(&self, level: impl FnOnce() -> usize) -> usize {
        let (before, level) = (self.0.swap(0, AcqRel), level());
        self.note(level);
        before.max(level)
    }
}
