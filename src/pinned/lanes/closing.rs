//! Whether a pool has been closed, after which nobody comes by to look for items.

use crate::pinned::sync::{AtomicBool, fence};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

/// One thread closes and then looks for items, and another adds one and then asks. At least one of
/// them finds what the other did.
#[derive(Default)]
pub struct Closing(AtomicBool);

impl Closing {
    pub fn close(&self) {
        self.0.store(true, Relaxed);
        fence(SeqCst);
    }

    pub fn is_closed(&self) -> bool {
        fence(SeqCst);
        self.0.load(Relaxed)
    }
}
