//! One stream's buffers, from their release until the device has done with them.
//!
//! A released item goes into a lock-free inbox. *Sealing* empties the inbox and only then records
//! an event, which therefore lies behind the work on every item of that batch. *Polling* gives out
//! the batches whose events have completed. Any thread may do either. The queue's lock is taken a
//! few times for a batch, and never across a call to the device.
//!
//! If the device fails, an item waits for a later event, or is *evicted* to wait for a fence.

use super::inbox::{Inbox, Item};
use crate::pinned::backend::{Event, Stream};
use crate::pinned::error::Error;
use crate::pinned::sync::{AtomicUsize, Mutex, lock};
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// The most items under one event. A batch costs ten to twenty calls to CUDA's driver, and this
/// many bring that under a tenth of a call each.
pub const BATCH_ITEMS: usize = 256;

/// The bytes that fill a batch, so that little memory waits for an event that is yet to come.
pub const BATCH_BYTES: usize = 256 << 10;

/// An event, and its place among the others of its lane.
#[derive(Clone)]
pub struct Marker {
    place: usize,
    pub event: Arc<dyn Event>,
}

/// What a lane still waits for after it was polled.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Awaiting {
    Device,
    /// No batch is left, or only those whose events fail.
    Nothing,
}

/// Where an item came in its batch.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Position {
    First,
    Middle,
    /// It is time to seal.
    Last,
}

pub struct Lane<T> {
    inbox: Inbox<T>,
    /// How full the inbox is, out of [`BATCH_BYTES`]. It only decides when to seal.
    fullness: AtomicUsize,
    /// The bytes of all items in the inbox, in the queue, or on their way between the two.
    pending: AtomicUsize,
    markers: AtomicUsize,
    /// The sealed batches, oldest event first.
    queue: Mutex<VecDeque<(Marker, Vec<Box<T>>)>>,
}

impl<T: Item> Lane<T> {
    pub fn new() -> Self {
        Self {
            inbox: Inbox::new(),
            fullness: AtomicUsize::new(0),
            pending: AtomicUsize::new(0),
            markers: AtomicUsize::new(0),
            queue: Mutex::new(VecDeque::new()),
        }
    }

    pub fn pending(&self) -> usize {
        self.pending.load(Acquire)
    }

    /// Adds an item whose work is already queued.
    pub fn push(&self, item: Box<T>) -> Position {
        let weight = item.bytes().clamp(BATCH_BYTES / BATCH_ITEMS, BATCH_BYTES);
        self.pending.fetch_add(item.bytes(), Relaxed);
        self.inbox.push(item);
        match self.fullness.fetch_add(weight, Relaxed) {
            before if before + weight >= BATCH_BYTES => Position::Last,
            0 => Position::First,
            _ => Position::Middle,
        }
    }

    /// Makes the next item count as the first of a batch.
    pub fn restart(&self) {
        self.fullness.store(0, Relaxed);
    }

    /// Hands `hold` all that has no event yet, although a device may still be using it.
    pub fn evict(&self, hold: impl FnOnce(Vec<Box<T>>)) {
        self.restart();
        self.hand_over(self.inbox.take_all(), hold);
    }

    /// Adds an item that has an event of its own.
    pub fn push_behind(&self, marker: Marker, item: Box<T>) {
        self.pending.fetch_add(item.bytes(), Relaxed);
        self.enqueue(marker, vec![item]);
    }

    /// Records an event on this lane's stream.
    pub fn mark(&self, stream: &dyn Stream) -> Result<Marker, Error> {
        let event = stream.record()?.into();
        Ok(Marker { place: self.markers.fetch_add(1, Relaxed), event })
    }

    /// Puts all that is in the inbox behind one new event on this lane's stream.
    pub fn seal(&self, stream: &dyn Stream) -> Result<(), Error> {
        let fullness = self.fullness.swap(0, Relaxed);
        let items = self.inbox.take_all();
        if items.is_empty() {
            return Ok(());
        }
        match self.mark(stream) {
            Ok(marker) => {
                self.enqueue(marker, items);
                Ok(())
            }
            Err(error) => {
                self.reopen(items);
                self.fullness.fetch_add(fullness, Relaxed);
                Err(error)
            }
        }
    }

    /// Hands each finished batch to `reuse`. A batch whose event fails goes back to the inbox if
    /// somebody `can_reseal`, and otherwise stays to be asked again.
    pub fn poll(&self, can_reseal: bool, mut reuse: impl FnMut(Vec<Box<T>>)) -> Awaiting {
        let mut failed = 0;
        loop {
            let next = lock(&self.queue).get(failed).map(|(marker, _)| marker.clone());
            let Some(marker) = next else {
                return Awaiting::Nothing;
            };
            match marker.event.is_done() {
                Ok(false) => return Awaiting::Device,
                Ok(true) => self.hand_over(self.dequeue(&marker), &mut reuse),
                Err(_) if can_reseal => self.reopen(self.dequeue(&marker)),
                Err(_) => failed += 1,
            }
        }
    }

    fn hand_over(&self, items: Vec<Box<T>>, to: impl FnOnce(Vec<Box<T>>)) {
        let bytes = items.iter().map(|item| item.bytes()).sum();
        to(items);
        self.pending.fetch_sub(bytes, Release);
    }

    fn reopen(&self, items: Vec<Box<T>>) {
        items.into_iter().for_each(|item| self.inbox.push(item));
    }

    fn enqueue(&self, marker: Marker, items: Vec<Box<T>>) {
        let mut queue = lock(&self.queue);
        let index = queue.partition_point(|(other, _)| other.place < marker.place);
        queue.insert(index, (marker, items));
    }

    /// The items behind `marker`, or none if another thread was quicker. The caller's copy of the
    /// marker keeps the event from being destroyed under the lock.
    fn dequeue(&self, marker: &Marker) -> Vec<Box<T>> {
        let mut queue = lock(&self.queue);
        let index = queue.binary_search_by_key(&marker.place, |(other, _)| other.place);
        let batch = index.ok().and_then(|index| queue.remove(index));
        batch.map(|(_, items)| items).unwrap_or_default()
    }
}
