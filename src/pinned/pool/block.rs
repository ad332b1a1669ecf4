//! A block: a piece of a region, while it is out of the pool's free space.

use super::central::Central;
use crate::pinned::lanes::lane::Item;
use std::sync::Arc;

/// The right to use a block. It travels between buffers, caches and lanes as one pointer.
///
/// Dropping it leaks the memory, so that unwinding can never free what a copy is using.
pub type Block = Box<Header>;

pub struct Header {
    pub start: usize,
    pub size: usize,
    /// The node that the block's region is on.
    pub node: u32,
    /// Counted once for each trip out of the free space, and not for each use of the block.
    pub pool: Arc<Central>,
}

impl Item for Block {
    fn bytes(&self) -> usize {
        self.size
    }
}
