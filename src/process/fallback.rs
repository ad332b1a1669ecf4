//! Records of what the heap wanted from the system and had to do without.

use crate::report::Fallback;
use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

static IN_FORCE: AtomicU32 = AtomicU32::new(0);

/// Records whether `fallback` was needed on the latest attempt.
pub fn note(fallback: Fallback, needed: bool) {
    if needed == is_in_force(fallback) {
        return;
    }
    match needed {
        true => IN_FORCE.fetch_or(1 << fallback as u32, Relaxed),
        false => IN_FORCE.fetch_and(!(1 << fallback as u32), Relaxed),
    };
}

pub fn is_in_force(fallback: Fallback) -> bool {
    IN_FORCE.load(Relaxed) & (1 << fallback as u32) != 0
}
