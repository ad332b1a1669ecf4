//! What a page says about its blocks, in one word that a free finds by arithmetic.

use super::region::Region;
use crate::policy::class::Class;
use core::sync::atomic::Ordering::Relaxed;

/// A span's pages get theirs before its blocks are handed out. They stay as they are until all are
/// back, unless another shard adopts the span.
#[derive(Clone, Copy)]
pub struct Tag {
    /// The index of the class of the span's blocks.
    pub class: u8,
    /// How many pages earlier the span starts.
    pub offset: u8,
    /// The number of the shard that owns the span.
    pub owner: u16,
}

impl Tag {
    /// The tag of the page at `address`.
    ///
    /// # Safety
    /// The address is in a run.
    #[inline(always)]
    pub unsafe fn of(address: usize) -> Self {
        // SAFETY: as the caller promises.
        let word = unsafe { Region::tag(address) }.load(Relaxed);
        Self { class: (word >> 24) as u8, offset: (word >> 16) as u8, owner: word as u16 }
    }

    /// Makes this the tag of the page at `address`.
    ///
    /// # Safety
    /// That is in a run of the caller's.
    #[inline]
    pub unsafe fn put_on(self, address: usize) {
        let word =
            u32::from(self.class) << 24 | u32::from(self.offset) << 16 | u32::from(self.owner);
        // SAFETY: as the caller promises.
        unsafe { Region::tag(address) }.store(word, Relaxed);
    }

    #[inline(always)]
    pub fn class(self) -> Option<Class> {
        Class::from_index(self.class.into())
    }
}
