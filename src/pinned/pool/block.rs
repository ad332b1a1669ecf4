//! A block: a piece of a region, while it is out of the free space of a pool `P`.

use super::uses::Uses;
use crate::pinned::lanes::inbox::{Item, Link};
use std::ops::Range;
use std::sync::Arc;

pub struct Header<P> {
    pub start: usize,
    pub size: usize,
    /// The node that the block's region is on.
    pub node: u32,
    /// Counted once for each trip out of the free space, and not for each use of the block.
    pub pool: Arc<P>,
    pub uses: Uses,
    link: Link<Self>,
}

impl<P> Header<P> {
    pub fn new(start: usize, size: usize, node: u32, pool: Arc<P>) -> Self {
        Self { start, size, node, pool, uses: Uses::default(), link: Link::NONE }
    }

    pub fn range(&self) -> Range<usize> {
        self.start..self.start + self.size
    }
}

impl<P: Send + Sync> Item for Header<P> {
    fn bytes(&self) -> usize {
        self.size
    }

    fn link(&mut self) -> &mut Link<Self> {
        &mut self.link
    }
}
