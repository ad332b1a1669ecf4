//! What the heap does for the layers above it that hold blocks or locks of their own.

use crate::pages::Arena;
use crate::process::permanent::Link;
use crate::sys::lock::Hold;

pub type Visit<'a> = &'a mut dyn FnMut(&'static dyn Hold);

/// A layer that stands between the program and the heap.
pub struct Layer {
    pub each_lock: fn(Visit),
    /// The bytes of an arena's that it holds and the program has freed.
    pub cached_in: fn(&Arena) -> usize,
    pub trim: fn(),
    pub at_exit: fn(),
}

pub(super) static LAYER: Link<Layer> = Link::new();
