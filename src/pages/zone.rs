//! What has been put in each 16 GiB of addresses, for telling what any pointer is at a glance.

use crate::policy::units::REGION;
use core::sync::atomic::{AtomicU8, Ordering::Relaxed};

/// Flags that are only ever set. That happens before a block is handed out, so whoever has the block
/// sees them.
pub struct Zone(AtomicU8);

static ZONES: [Zone; 1 << 14] = [const { Zone(AtomicU8::new(0)) }; _];

impl Zone {
    pub const REGION: u8 = 1;
    /// A direct mapping has started here. The kernel seldom puts one between the parts of a region.
    pub const DIRECT: u8 = 2;

    /// Higher bits of the address are ignored.
    #[inline(always)]
    pub fn of(address: usize) -> &'static Self {
        &ZONES[address / REGION % ZONES.len()]
    }

    pub(super) fn note(&self, flag: u8) {
        self.0.fetch_or(flag, Relaxed);
    }

    #[inline(always)]
    pub fn flags(&self) -> u8 {
        self.0.load(Relaxed)
    }
}
