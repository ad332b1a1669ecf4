//! A lock-free list that any thread adds to, and that is only ever emptied whole.
//!
//! Since nobody removes a single item, nobody reads one that another thread may free, and an
//! address that comes round again does no harm. Items hold their own links, so none is allocated.

use crate::pinned::sync::AtomicPtr;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// Something that waits for a device. Dropping it must not make its memory available.
pub trait Item: Send + Sized {
    fn bytes(&self) -> usize;

    /// The same field every time.
    fn link(&mut self) -> &mut Link<Self>;
}

/// The next item, while this one is in an inbox.
pub struct Link<T>(*mut T);

impl<T> Link<T> {
    pub const NONE: Self = Self(ptr::null_mut());
}

// SAFETY: only the inbox follows the pointer, and only while it owns the item.
unsafe impl<T> Send for Link<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Link<T> {}

/// The list. What is still in it when it is dropped is leaked.
pub struct Inbox<T> {
    head: AtomicPtr<T>,
}

impl<T: Item> Inbox<T> {
    pub fn new() -> Self {
        Self { head: AtomicPtr::new(ptr::null_mut()) }
    }

    pub fn push(&self, item: Box<T>) {
        let (item, mut next) = (Box::into_raw(item), self.head.load(Relaxed));
        loop {
            // SAFETY: the item is ours until the exchange succeeds.
            unsafe { (*item).link().0 = next };
            match self.head.compare_exchange_weak(next, item, Release, Relaxed) {
                Ok(_) => return,
                Err(head) => next = head,
            }
        }
    }

    pub fn take_all(&self) -> Vec<Box<T>> {
        let mut next = self.head.swap(ptr::null_mut(), Acquire);
        let mut items = Vec::new();
        while !next.is_null() {
            // SAFETY: every item came from `Box::into_raw`, and the swap gave us the whole chain.
            let mut item = unsafe { Box::from_raw(next) };
            next = item.link().0;
            items.push(item);
        }
        items
    }
}
