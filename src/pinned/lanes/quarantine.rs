//! Items that a device may be using on a stream that nobody can name.
//!
//! Whoever clears the quarantine takes the items out first, and only then waits for all of the
//! device's work. That wait therefore covers whatever was queued before any of them came in.

use super::inbox::{Inbox, Item};
use crate::pinned::sync::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

#[repr(align(128))]
pub struct Quarantine<T> {
    inbox: Inbox<T>,
    /// Those of the items that have been taken out count until they are discharged.
    bytes: AtomicUsize,
}

impl<T: Item> Quarantine<T> {
    pub fn new() -> Self {
        Self { inbox: Inbox::new(), bytes: AtomicUsize::new(0) }
    }

    pub fn bytes(&self) -> usize {
        self.bytes.load(Acquire)
    }

    pub fn admit(&self, item: Box<T>) {
        self.bytes.fetch_add(item.bytes(), Relaxed);
        self.inbox.push(item);
    }

    /// The caller must [put back](Self::put_back) or [discharge](Self::discharge) what it gets.
    pub fn take_all(&self) -> Vec<Box<T>> {
        self.inbox.take_all()
    }

    pub fn put_back(&self, items: Vec<Box<T>>) {
        items.into_iter().for_each(|item| self.inbox.push(item));
    }

    pub fn discharge(&self, items: Vec<Box<T>>, reuse: impl FnOnce(Vec<Box<T>>)) {
        let bytes = items.iter().map(|item| item.bytes()).sum();
        reuse(items);
        self.bytes.fetch_sub(bytes, Release);
    }
}
