//! Tells `benches/peers/counts` of every lock and system call. No shipped build has this.

use libc::c_long;
use std::sync::OnceLock;

/// What a thread in the heap is doing.
#[derive(Clone, Copy)]
pub enum Event {
    /// It has found a lock open, and taken it.
    Locked,
    /// It has found a lock held, and will wait to take it.
    Waiting,
    /// It is about to make the system call with this number and these arguments.
    Calling(c_long, [usize; 6]),
}

/// It runs inside the heap and on the helper, so it may neither allocate nor use thread-local storage.
pub static OBSERVER: OnceLock<fn(Event)> = OnceLock::new();

pub fn tell(event: Event) {
    OBSERVER.get().inspect(|observer| observer(event));
}
