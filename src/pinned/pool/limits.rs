//! Arithmetic only: what a pool's settings allow a request.

use super::size::{self, LARGEST_CACHED};
use crate::pinned::error::{Bytes, Error, bail};

/// A region's slack lets it serve nearly equal sizes and be whole huge pages. That is worth more
/// than the room for one block in this many.
const FEW: usize = 16;

/// The sizes that the builder was given, in whole pages.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub page: usize,
    pub initial: usize,
    pub max: usize,
    pub low: usize,
    pub target: usize,
    /// The maximum as the user gave it, if they did.
    pub given_max: Option<usize>,
}

/// A block that is wanted.
#[derive(Clone, Copy)]
pub struct Request {
    pub size: usize,
    /// The smallest region that holds it.
    pub least: usize,
    /// The most that may be pinned for its sake.
    pub max: usize,
    /// Whether the maximum is a whole number of such buffers.
    is_counted: bool,
}

impl Limits {
    /// The request for `len` bytes, if that can ever fit.
    pub fn request(&self, len: usize) -> Result<Request, Error> {
        let Some(size) = size::block(len, self.page).filter(|&size| size <= self.max) else {
            let (len, max) = (Bytes(len), Bytes(self.max));
            bail!(
                Exhausted,
                "{len} is more than the pinned pool's maximum of {max}; raise `max_size`"
            );
        };
        let counted = self.given_max.filter(|max| max.is_multiple_of(len));
        // A maximum that was meant as so many such buffers is rounded up to pages as they are.
        let rounded =
            counted.filter(|_| len > LARGEST_CACHED).map(|max| (max / len).saturating_mul(size));
        let (least, max) = (size.next_multiple_of(self.page), self.max.max(rounded.unwrap_or(0)));
        Ok(Request { size, least, max, is_counted: counted.is_some() })
    }

    /// The `wanted` length of a region, cut down if its slack would take the room of another block.
    pub fn fit(&self, wanted: usize, request: Request, room: usize) -> usize {
        let (size, wanted) = (request.size, wanted.min(room));
        let matters = request.is_counted || room / size < FEW;
        if !matters || wanted / size + (room - wanted) / size == room / size {
            return wanted;
        }
        let mut whole = (1..=wanted / size).rev().map(|blocks| blocks * size);
        whole.find(|len| len.is_multiple_of(self.page)).unwrap_or(wanted)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_maximum_of_so_many_buffers_holds_that_many() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..20_000 {
            let page = 4096 << (2 * random.u32(0..3));
            let len = match random.bool() {
                true => LARGEST_CACHED + 1 + (random.usize(..1 << 24) >> random.u32(0..8)),
                false => size::block(random.usize(1..=LARGEST_CACHED), page).unwrap(),
            };
            let count = random.usize(1..200);
            let (max, given_max) = ((count * len).next_multiple_of(page), Some(count * len));
            let limits = Limits { page, initial: 0, max, low: 0, target: 0, given_max };
            let request = limits.request(len).unwrap();
            let (mut room, mut held) = (request.max, 0);
            while room >= request.least {
                let region = limits.fit(size::region(request.size, page), request, room);
                (room, held) = (room - region, held + region / request.size);
            }
            assert!(held >= count && request.max < count * (len + page), "{count} of {len}");
        }
    }
}
