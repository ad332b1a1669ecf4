//! Work for ThreadSanitizer, which finds a race only where nothing else orders the two accesses.
//!
//! So the threads here share as little as they can, and it falls to the heap to order a block's last
//! use before its next owner's first. They write only the ends of a block, since every byte is slow.

use std::hint::black_box;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, thread};

// Its global allocator is numaheap.
use anywhere as _;
use fastrand::Rng;

const LANES: u64 = 4;
const LEGS: u64 = 6;
const STEPS: usize = 5000;

/// A vector whose capacity starts and ends with the same tag.
struct Block(Vec<u8>);

impl Block {
    fn new(rng: &mut Rng) -> Self {
        let size = size(rng);
        let mut bytes = if rng.u8(..8) == 0 { vec![0; size] } else { Vec::with_capacity(size) };
        bytes.clear();
        bytes.push(rng.u8(..));
        Self::tagged(bytes)
    }

    fn tagged(mut bytes: Vec<u8>) -> Self {
        let tag = bytes[0];
        bytes.spare_capacity_mut().last_mut().unwrap().write(tag);
        Self(black_box(bytes))
    }

    fn resized(mut self, size: usize) -> Self {
        let mut bytes = self.take();
        bytes.shrink_to(size);
        bytes.reserve_exact(size - 1);
        Self::tagged(bytes)
    }

    fn take(&mut self) -> Vec<u8> {
        if let Some(last) = self.0.spare_capacity_mut().last() {
            // SAFETY: `tagged` wrote it.
            assert_eq!(unsafe { last.assume_init() }, self.0[0]);
        }
        std::mem::take(&mut self.0)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.take();
    }
}

/// From 8 bytes to 8 MiB, and mostly under 8 KiB.
fn size(rng: &mut Rng) -> usize {
    let most = if rng.u8(..64) == 0 { 23 } else { 13 };
    let least = 1 << rng.u32(3..most);
    rng.usize(least..2 * least)
}

/// Replaces and resizes blocks, and gives those that it replaces to `retire`.
fn churn(seed: u64, retire: impl Fn(Block)) {
    let rng = &mut Rng::with_seed(seed);
    let mut blocks = Vec::from_iter((0..500).map(|_| Block::new(rng)));
    for _ in 0..STEPS {
        let block = blocks.swap_remove(rng.usize(..blocks.len()));
        if rng.u8(..8) == 0 {
            blocks.push(block.resized(size(rng)));
        } else {
            retire(block);
            blocks.push(Block::new(rng));
        }
    }
}

/// A relay of short-lived threads. In every other lane, a thread of its own frees their blocks.
fn lane(lane: u64) {
    let (sender, receiver) = mpsc::sync_channel(256);
    let consumer = thread::spawn(|| receiver.into_iter().for_each(drop));
    for leg in 0..LEGS {
        let sender = lane.is_multiple_of(2).then(|| sender.clone());
        let retire =
            move |block| sender.iter().zip([block]).for_each(|(to, it)| to.send(it).unwrap());
        thread::spawn(move || churn(lane * LEGS + leg, retire)).join().unwrap();
    }
    drop(sender);
    consumer.join().unwrap();
}

fn stress() {
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) {
                numaheap::trim();
                numaheap::reserve(1 << 20).unwrap();
                black_box(numaheap::stats());
                thread::sleep(Duration::from_millis(20));
            }
        });
        let lanes = Vec::from_iter((0..LANES).map(|index| scope.spawn(move || lane(index))));
        let ends = Vec::from_iter(lanes.into_iter().map(|lane| lane.join()));
        done.store(true, Relaxed);
        assert!(ends.iter().all(Result::is_ok));
    });
}

/// A real race on a block. The heap maps its memory by raw system calls at addresses of its own
/// choice, so this shows that the detector still watches it.
fn race_on_purpose() {
    static WRITTEN: AtomicBool = AtomicBool::new(false);
    let address = Box::into_raw(Box::new(0_u64)).expose_provenance();
    // SAFETY: none. The detector must report this.
    let write =
        move || unsafe { std::ptr::with_exposed_provenance_mut::<u64>(address).write_volatile(1) };
    let other = thread::spawn(move || {
        write();
        WRITTEN.store(true, Relaxed);
    });
    while !WRITTEN.load(Relaxed) {
        thread::yield_now();
    }
    write();
    other.join().unwrap();
}

fn main() {
    match env::args().nth(1).as_deref() {
        Some("on-purpose") => race_on_purpose(),
        _ => stress(),
    }
}
