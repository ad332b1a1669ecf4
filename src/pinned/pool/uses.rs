//! The copies that another library has queued on a buffer, which the program still holds.
//!
//! Each stream that has used the buffer has one event here, behind its latest copy. A write is
//! noted only through an exclusive borrow of the buffer, so readers never race with a writer.

use crate::pinned::backend::{Event, StreamId};
use crate::pinned::error::Error;
use crate::pinned::sync::{AtomicBool, Mutex, lock};
use std::any::Any;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// An event that its maker can recognise again.
pub trait Mark: Event + Any {}

impl<T: Event> Mark for T {}

#[derive(Default)]
pub struct Uses {
    is_used: AtomicBool,
    is_written: AtomicBool,
    marks: Mutex<Vec<(StreamId, Arc<dyn Mark>)>>,
}

impl Uses {
    /// Whether a copy may still be reading or writing the buffer.
    #[inline]
    pub fn any(&self) -> bool {
        self.is_used.load(Relaxed)
    }

    /// Whether a copy may still be writing it.
    #[inline]
    pub fn any_write(&self) -> bool {
        self.is_written.load(Acquire)
    }

    pub fn marks(&self) -> Vec<(StreamId, Arc<dyn Mark>)> {
        lock(&self.marks).clone()
    }

    /// Notes a use on `stream`, and returns that stream's mark, which is `new` if it had none.
    #[cfg(feature = "cuda")]
    pub fn note(&self, stream: StreamId, new: &Arc<dyn Mark>, writes: bool) -> Arc<dyn Mark> {
        self.is_used.store(true, Relaxed);
        self.is_written.fetch_or(writes, Relaxed);
        let mut marks = lock(&self.marks);
        let index = marks.iter().position(|(id, _)| *id == stream).unwrap_or_else(|| {
            marks.push((stream, new.clone()));
            marks.len() - 1
        });
        marks[index].1.clone()
    }

    /// Waits until the buffer can be read.
    pub fn wait(&self) -> Result<(), Error> {
        self.marks().iter().try_for_each(|(_, mark)| mark.wait())?;
        self.is_written.store(false, Release);
        Ok(())
    }

    /// Waits until it can be written.
    pub fn finish(&mut self) -> Result<(), Error> {
        if self.any() {
            self.wait()?;
            self.forget();
        }
        Ok(())
    }

    /// Forgets the uses if all were on `stream`, which orders them anyway, and tells if none is left.
    #[inline]
    pub fn leave_to(&mut self, stream: StreamId) -> bool {
        if self.any() && self.marks().iter().all(|(id, _)| *id == stream) {
            self.forget();
        }
        !self.any()
    }

    /// Adds one more event to wait for.
    pub fn add(&mut self, stream: StreamId, event: Box<dyn Event>) {
        struct Boxed(Box<dyn Event>);
        // SAFETY: it passes each call on.
        unsafe impl Event for Boxed {
            fn is_done(&self) -> Result<bool, Error> {
                self.0.is_done()
            }

            fn wait(&self) -> Result<(), Error> {
                self.0.wait()
            }
        }
        lock(&self.marks).push((stream, Arc::new(Boxed(event))));
    }

    pub fn forget(&mut self) {
        drop(mem::take(self));
    }
}
