//! One stream's buffers, from their release until the device has done with them.
//!
//! A released item goes into a lock-free inbox. *Sealing* empties the inbox and only then records
//! an event, which therefore lies behind the work on every item of that batch. *Polling* gives out
//! the batches whose events have completed. Any thread may do either. The queue's lock is taken a
//! few times for a batch, and never across a call to the device.
//!
//! An item leaves in no other way. If the device fails, it waits for a later event.

use super::inbox::Inbox;
use crate::pinned::backend::{Event, Stream};
use crate::pinned::error::Error;
use crate::pinned::sync::{AtomicUsize, Mutex, lock};
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// The most items under one event. With 32 threads in the driver an event costs 40 µs to record
/// and query, so this many bring it well under 1 µs each.
pub const BATCH_ITEMS: usize = 64;

/// The bytes that fill a batch, so that little memory waits for an event that is yet to come.
pub const BATCH_BYTES: usize = 256 << 10;

/// Something that waits in a lane. Dropping it must not make its memory available.
pub trait Item: Send {
    fn bytes(&self) -> usize;
}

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

pub struct Lane<T> {
    inbox: Inbox<T>,
    /// How full the inbox is, out of [`BATCH_BYTES`]. It only decides when to seal.
    fullness: AtomicUsize,
    /// The bytes of all items in the inbox, in the queue, or on their way between the two.
    pending: AtomicUsize,
    markers: AtomicUsize,
    /// The sealed batches, oldest event first.
    queue: Mutex<VecDeque<(Marker, Vec<T>)>>,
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

    /// Adds an item whose work is already queued, and tells whether it is time to seal.
    pub fn push(&self, item: T) -> bool {
        let weight = item.bytes().clamp(BATCH_BYTES / BATCH_ITEMS, BATCH_BYTES);
        self.pending.fetch_add(item.bytes(), Relaxed);
        self.inbox.push(item);
        self.fullness.fetch_add(weight, Relaxed) + weight >= BATCH_BYTES
    }

    /// Adds an item that has an event of its own.
    pub fn push_behind(&self, marker: Marker, item: T) {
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
        self.fullness.store(0, Relaxed);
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
                Err(error)
            }
        }
    }

    /// Hands each finished batch to `reuse`. A batch whose event fails goes back to the inbox if
    /// somebody `can_reseal`, and otherwise stays to be asked again.
    pub fn poll(&self, can_reseal: bool, mut reuse: impl FnMut(Vec<T>)) -> Awaiting {
        let mut failed = 0;
        loop {
            let next = lock(&self.queue).get(failed).map(|(marker, _)| marker.clone());
            let Some(marker) = next else {
                return Awaiting::Nothing;
            };
            match marker.event.is_done() {
                Ok(false) => return Awaiting::Device,
                Ok(true) => {
                    let items = self.dequeue(&marker);
                    let bytes = items.iter().map(T::bytes).sum();
                    reuse(items);
                    self.pending.fetch_sub(bytes, Release);
                }
                Err(_) if can_reseal => self.reopen(self.dequeue(&marker)),
                Err(_) => failed += 1,
            }
        }
    }

    fn reopen(&self, items: Vec<T>) {
        items.into_iter().for_each(|item| self.inbox.push(item));
    }

    fn enqueue(&self, marker: Marker, items: Vec<T>) {
        let mut queue = lock(&self.queue);
        let index = queue.partition_point(|(other, _)| other.place < marker.place);
        queue.insert(index, (marker, items));
    }

    /// The items behind `marker`, or none if another thread was quicker. The caller's copy of the
    /// marker keeps the event from being destroyed under the lock.
    fn dequeue(&self, marker: &Marker) -> Vec<T> {
        let mut queue = lock(&self.queue);
        let index = queue.binary_search_by_key(&marker.place, |(other, _)| other.place);
        let batch = index.ok().and_then(|index| queue.remove(index));
        batch.map(|(_, items)| items).unwrap_or_default()
    }
}
