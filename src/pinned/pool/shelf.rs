//! Stacks of boxes that one thread fills and empties, and that any thread can raid.
//!
//! Only the owner makes a slot full, with a plain store, and it knows that the slots from `top` up
//! are empty. Whoever swaps a slot with null owns what was in it. So a push and a pop cost one
//! atomic read-modify-write between them, on a line that no other thread writes.
//!
//! Closing pairs a heavy fence with the light one in `push`: either the raid that follows `close`
//! finds the box, or the owner finds the shelf closed and raids it itself.

use crate::pinned::sync::{AtomicBool, AtomicPtr, AtomicUsize, heavy_fence, light_fence};
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// `N` stacks. Its owner alone calls `push` and `pop`; a second caller could leak boxes.
pub struct Shelf<T, const N: usize> {
    stacks: [Stack<T>; N],
    closed: AtomicBool,
}

struct Stack<T> {
    top: AtomicUsize,
    slots: Box<[AtomicPtr<T>]>,
}

/// What became of a box that was pushed.
#[must_use]
pub enum Pushed<T> {
    Kept,
    /// The stack has no room for it.
    Full(Box<T>),
    /// It is on a closed shelf, which the owner must now raid.
    TooLate,
}

impl<T: Send, const N: usize> Shelf<T, N> {
    /// Makes empty stacks, given the depth of each.
    pub fn new(depth: impl Fn(usize) -> usize) -> Self {
        let stack = |index| Stack {
            top: AtomicUsize::new(0),
            slots: (0..depth(index)).map(|_| AtomicPtr::new(ptr::null_mut())).collect(),
        };
        Self { stacks: std::array::from_fn(stack), closed: AtomicBool::new(false) }
    }

    #[inline]
    pub fn push(&self, stack: usize, item: Box<T>) -> Pushed<T> {
        let stack = &self.stacks[stack];
        let top = stack.top.load(Relaxed);
        let Some(slot) = stack.slots.get(top) else {
            return Pushed::Full(item);
        };
        slot.store(Box::into_raw(item), Release);
        stack.top.store(top + 1, Relaxed);
        light_fence();
        if self.is_closed() { Pushed::TooLate } else { Pushed::Kept }
    }

    #[inline]
    pub fn pop(&self, stack: usize) -> Option<Box<T>> {
        let stack = &self.stacks[stack];
        loop {
            let top = stack.top.load(Relaxed).checked_sub(1)?;
            stack.top.store(top, Relaxed);
            if let Some(item) = take(stack.slots.get(top)?) {
                return Some(item);
            }
        }
    }

    /// Takes every box, from any thread.
    pub fn raid(&self) -> impl Iterator<Item = Box<T>> {
        (0..N).flat_map(|stack| self.full_slots(stack)).filter_map(take)
    }

    /// How many boxes a stack holds.
    pub fn count(&self, stack: usize) -> usize {
        self.full_slots(stack).count()
    }

    /// Closes shelves. One raid after this leaves each of them empty for good.
    pub fn close<'a>(shelves: impl IntoIterator<Item = &'a Self>, pushes_may_race: bool)
    where
        T: 'a,
    {
        shelves.into_iter().for_each(|shelf| shelf.closed.store(true, Relaxed));
        if pushes_may_race {
            heavy_fence();
        }
    }

    #[inline]
    pub fn is_closed(&self) -> bool {
        self.closed.load(Relaxed)
    }

    fn full_slots(&self, stack: usize) -> impl Iterator<Item = &AtomicPtr<T>> {
        self.stacks[stack].slots.iter().filter(|slot| !slot.load(Relaxed).is_null())
    }
}

#[inline]
fn take<T>(slot: &AtomicPtr<T>) -> Option<Box<T>> {
    let item = slot.swap(ptr::null_mut(), Acquire);
    // SAFETY: a full slot holds a pointer from `Box::into_raw`, which the swap gave to us alone.
    (!item.is_null()).then(|| unsafe { Box::from_raw(item) })
}
