//! A block in a program's hands.

use super::block::Block;
use super::cache;
use super::size::GRANULE;
use crate::pinned::backend::region;
use crate::pinned::error::{Bytes, Error, bail};
use bytemuck::Pod;
use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};
use std::{fmt, mem, slice};

/// Pinned bytes, which go back to their pool when this is dropped.
///
/// It is aligned to 256 bytes, and to a page if it was allocated with a page or more, so
/// `bytemuck::cast_slice` can view it as any plain type. Dropping it never calls the device: if
/// you gave its address to a device yourself, use [`PinnedStream::release`] instead.
///
/// In a forked child it is ordinary memory that starts as zeroes.
///
/// [`PinnedStream::release`]: crate::pinned::PinnedStream::release
pub struct PinnedBuf {
    /// `None` if the capacity is zero.
    block: Option<Block>,
    len: usize,
}

impl PinnedBuf {
    pub(in crate::pinned) const EMPTY: Self = Self { block: None, len: 0 };

    #[inline]
    pub(in crate::pinned) fn new(block: Block, len: usize) -> Self {
        debug_assert!(len <= block.size);
        Self { block: Some(block), len }
    }

    /// The greatest length that this buffer can be given.
    pub fn capacity(&self) -> usize {
        self.block.as_ref().map_or(0, |block| block.size)
    }

    /// Changes the length without moving or writing anything. Zero discards the contents.
    ///
    /// # Errors
    /// If `len` is more than the capacity.
    pub fn set_len(&mut self, len: usize) -> Result<(), Error> {
        if len > self.capacity() {
            let (len, capacity) = (Bytes(len), Bytes(self.capacity()));
            bail!(InvalidInput, "{len} do not fit in a buffer of {capacity}; take a larger one");
        }
        self.len = len;
        Ok(())
    }

    /// Replaces the contents, and the length, with those of `values`.
    ///
    /// # Errors
    /// If they take more than the capacity. The buffer is then unchanged.
    pub fn assign<T: Pod>(&mut self, values: &[T]) -> Result<(), Error> {
        self.set_len(size_of_val(values))?;
        self.copy_from_slice(bytemuck::cast_slice(values));
        Ok(())
    }

    pub(in crate::pinned) fn block(&self) -> Option<&Block> {
        self.block.as_ref()
    }

    pub(in crate::pinned) fn into_block(mut self) -> Option<Block> {
        self.block.take()
    }

    /// The bytes, without a reference that would forbid a device to write them.
    pub(in crate::pinned) fn raw(&self) -> NonNull<[u8]> {
        region::slice(self.start()..self.start() + self.len)
    }

    #[inline]
    fn start(&self) -> usize {
        self.block.as_ref().map_or(GRANULE, |block| block.start)
    }
}

impl Deref for PinnedBuf {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the block is ours, keeps its region mapped, and began as the kernel's zeroes.
        // A copy takes the buffer by value, so none is running.
        unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(self.start()), self.len) }
    }
}

impl DerefMut for PinnedBuf {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        let start = ptr::with_exposed_provenance_mut(self.start());
        // SAFETY: as for `deref`.
        unsafe { slice::from_raw_parts_mut(start, self.len) }
    }
}

impl AsRef<[u8]> for PinnedBuf {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for PinnedBuf {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl Drop for PinnedBuf {
    #[inline]
    fn drop(&mut self) {
        match self.block.take() {
            Some(block) if block.pool.is_inherited() => mem::forget(block),
            Some(block) => cache::free(block),
            None => {}
        }
    }
}

impl fmt::Debug for PinnedBuf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PinnedBuf")
            .field("len", &self.len)
            .field("capacity", &self.capacity())
            .finish_non_exhaustive()
    }
}
