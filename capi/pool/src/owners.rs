//! The buffer behind each pointer that a program holds.
//!
//! It is a tree over addresses, like a page table, whose nodes are never removed. It has no lock, so
//! threads do not meet in it and a forked child can use it.

use heap::pinned::PinnedBuf;
use once_cell::race::OnceBox;
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

/// Every buffer starts on a multiple of this.
pub const GRANULE: usize = 256;

/// A node has 8 KiB, and four levels cover the 48 bits that the kernel's addresses have unasked.
const FAN: usize = 1 << 10;

type Node<T> = OnceBox<[T; FAN]>;

static ROOT: Node<Node<Node<Node<AtomicPtr<PinnedBuf>>>>> = OnceBox::new();

fn child<T: Default>(node: &Node<T>, index: usize, grow: bool) -> Option<&T> {
    let new = || Box::new(std::array::from_fn(|_| T::default()));
    if grow { Some(node.get_or_init(new)) } else { node.get() }?.get(index)
}

fn slot(address: usize, grow: bool) -> Option<&'static AtomicPtr<PinnedBuf>> {
    let index = address.is_multiple_of(GRANULE).then_some(address / GRANULE)?;
    let upper = child(&ROOT, index / FAN.pow(3), grow)?;
    let lower = child(child(upper, index / FAN.pow(2) % FAN, grow)?, index / FAN % FAN, grow)?;
    child(lower, index % FAN, grow)
}

/// Records the owner of an address that lies in it, unless that is out of the tree's range.
pub fn insert(address: usize, owner: PinnedBuf) -> Option<()> {
    slot(address, true).map(|slot| slot.store(Box::into_raw(Box::new(owner)), Release))
}

pub fn remove(address: usize) -> Option<PinnedBuf> {
    let owner = slot(address, false)?.swap(null_mut(), Acquire);
    // SAFETY: a full slot holds a pointer from `Box::into_raw`, which the swap gave to us alone.
    (!owner.is_null()).then(|| *unsafe { Box::from_raw(owner) })
}
