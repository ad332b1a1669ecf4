//! What all the pinned pools have pinned, for the statistics.

use super::peak::Peak;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

static BYTES: AtomicUsize = AtomicUsize::new(0);
pub static PEAK: Peak = Peak::new();

pub fn bytes() -> usize {
    BYTES.load(Relaxed)
}

/// Counts memory that has been pinned or, if `change` is negative, unpinned.
#[cfg(feature = "pinned")]
pub fn count(change: isize) {
    _ = BYTES.fetch_update(Relaxed, Relaxed, |bytes| Some(bytes.saturating_add_signed(change)));
    PEAK.note(bytes());
}

/// What a child inherits is not pinned.
#[cfg(feature = "pinned")]
pub fn forget() {
    BYTES.store(0, Relaxed);
    PEAK.reset(bytes);
}
