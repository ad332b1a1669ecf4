//! A block of a size chosen at run time, written enough to be real and to be checked.

use std::hint::black_box;
use std::mem::MaybeUninit;

use fastrand::Rng;

use crate::{Checksum, KIB};

/// The smallest page of any supported machine.
pub const PAGE: usize = 4 * KIB;

/// An allocation whose first and last bytes hold a tag.
pub struct Block(Box<[MaybeUninit<u8>]>);

impl Block {
    /// Allocates `size` bytes and writes to each page of them, so that an allocator gains nothing
    /// by handing out memory that is not there yet.
    #[inline]
    pub fn new(size: usize, tag: u8) -> Self {
        let mut bytes = Box::new_uninit_slice(size);
        let mut offset = 0;
        while offset < size {
            bytes[offset].write(tag);
            offset += PAGE;
        }
        bytes[size - 1].write(tag);
        black_box(bytes.as_mut_ptr());
        Self(bytes)
    }

    /// A block of `min..max` bytes, both powers of two. Each doubling of size is as likely as the
    /// next, since programs make more small blocks than large ones.
    #[inline]
    pub fn random(rng: &mut Rng, min: usize, max: usize) -> Self {
        let bits = rng.u64(..) as usize;
        let doublings = (max.ilog2() - min.ilog2()) as usize;
        let base = min << (((bits & 0xffff) * doublings) >> 16);
        Self::new(base + ((bits >> 24) & (base - 1)), (bits >> 16) as u8)
    }

    /// The size in bytes.
    pub fn size(&self) -> usize {
        self.0.len()
    }

    /// Reads the tags back.
    #[inline]
    pub fn read(&self) -> usize {
        let size = self.size();
        // SAFETY: `new` wrote both bytes.
        let (first, last) = unsafe { (self.0[0].assume_init(), self.0[size - 1].assume_init()) };
        size + usize::from(first) + usize::from(last)
    }
}

/// Frees a block chosen at random and makes another in its place, `count` times.
#[inline]
pub fn churn(
    slots: &mut [Option<Block>],
    count: usize,
    rng: &mut Rng,
    make: impl Fn(&mut Rng) -> Block,
) -> Checksum {
    let mut sum = Checksum::default();
    for _ in 0..count {
        let slot = &mut slots[rng.usize(..slots.len())];
        sum.add(slot.take().map_or(0, |block| block.read()));
        *slot = Some(make(rng));
    }
    sum
}

/// A table for [`churn`], with every slot filled.
pub fn table(len: usize, rng: &mut Rng, make: impl Fn(&mut Rng) -> Block) -> Vec<Option<Block>> {
    (0..len).map(|_| Some(make(rng))).collect()
}
