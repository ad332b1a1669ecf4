//! A lock-free list that any thread adds to, and that is only ever emptied whole.
//!
//! Since nobody removes a single node, nobody reads a node that another thread may free, and an
//! address that comes round again does no harm.

use crate::pinned::sync::AtomicPtr;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// The list. What is still in it when it is dropped is leaked.
pub struct Inbox<T> {
    head: AtomicPtr<Node<T>>,
}

struct Node<T> {
    item: T,
    next: *mut Node<T>,
}

impl<T: Send> Inbox<T> {
    pub fn new() -> Self {
        Self { head: AtomicPtr::new(ptr::null_mut()) }
    }

    pub fn push(&self, item: T) {
        let mut next = self.head.load(Relaxed);
        let node = Box::into_raw(Box::new(Node { item, next }));
        while let Err(head) = self.head.compare_exchange_weak(next, node, Release, Relaxed) {
            next = head;
            // SAFETY: the node is ours until the exchange succeeds.
            unsafe { (*node).next = next };
        }
    }

    pub fn take_all(&self) -> Vec<T> {
        let mut next = self.head.swap(ptr::null_mut(), Acquire);
        let mut items = Vec::new();
        while !next.is_null() {
            // SAFETY: every node came from `Box::into_raw`, and the swap gave us the whole chain.
            let node = unsafe { Box::from_raw(next) };
            items.push(node.item);
            next = node.next;
        }
        items
    }
}
