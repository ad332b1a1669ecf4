//! The table of a pool's streams.
//!
//! A stream's handle points straight at its route, so releasing a buffer looks nothing up. The
//! table is for everyone else: a thread that is short of memory walks it, without a lock, to find
//! buffers that the device has done with. A route leaves once it has no user and no buffer.

use super::inbox::Item;
use super::lane::{Awaiting, BATCH_BYTES, Lane};
use super::quarantine::Quarantine;
use super::table::Table;
use crate::pinned::backend::{Stream, StreamId};
use crate::pinned::error::ErrorKind;
use crate::pinned::sync::{AtomicUsize, Mutex, lock};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// What a pool keeps for one stream, on cache lines of its own.
#[repr(align(128))]
pub struct Route<T> {
    pub lane: Lane<T>,
    /// How many times a staged copy has set out to take a bounce buffer, and has given up or back.
    begun: AtomicUsize,
    ended: AtomicUsize,
    id: StreamId,
    /// It grows only in an edit of the table, so a route that leaves gains no user.
    users: AtomicUsize,
    /// The stream, if it is owned, so that any thread can seal the lane.
    sealer: Mutex<Option<Arc<dyn Stream>>>,
}

impl<T: Item> Route<T> {
    /// Runs `attempt`, which may take a bounce buffer and then lets go of it.
    pub fn staging<R>(&self, attempt: impl FnOnce() -> R) -> R {
        struct Ending<'a>(&'a AtomicUsize);
        impl Drop for Ending<'_> {
            fn drop(&mut self) {
                self.0.fetch_add(1, Release);
            }
        }
        self.begun.fetch_add(1, Relaxed);
        let _ending = Ending(&self.ended);
        attempt()
    }

    /// Says that a user will release nothing more.
    pub fn leave(&self) {
        self.users.fetch_sub(1, Release);
    }

    fn is_unused(&self) -> bool {
        self.users.load(Acquire) == 0
    }

    fn is_finished(&self) -> bool {
        self.is_unused() && self.lane.pending() == 0
    }

    fn reclaim(
        &self,
        reach: Reach,
        quarantine: Option<&Quarantine<T>>,
        reuse: impl FnMut(Vec<Box<T>>),
    ) -> Awaiting {
        let reach = if self.is_unused() { Reach::Everything } else { reach };
        let ignored = match reach {
            Reach::Unused => usize::MAX,
            Reach::Backlogs => BACKLOG,
            Reach::Sealable | Reach::Everything => 0,
        };
        if self.lane.pending() <= ignored {
            return Awaiting::Nothing;
        }
        let sealer = lock(&self.sealer).clone();
        // A failure leaves the items in the lane. The stream's own user hears of it.
        if let Some(stream) = sealer.as_ref().filter(|_| reach != Reach::Backlogs)
            && let Err(error) = self.lane.seal(&**stream)
            && error.kind() != ErrorKind::Capturing
            && let Some(quarantine) = quarantine.filter(|_| reach == Reach::Everything)
        {
            self.lane.evict(|items| items.into_iter().for_each(|item| quarantine.admit(item)));
        }
        self.lane.poll(sealer.is_some(), reuse)
    }
}

/// What a lane holds at most while its stream keeps up: a sealed batch and an open one.
const BACKLOG: usize = 2 * BATCH_BYTES;

/// How hard to look for items. Each step costs more calls to the device, and cuts batches short.
/// Routes that nobody uses any more are always searched in full.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Reach {
    Unused,
    /// Polls the lanes that hold more than their streams' users keep in circulation.
    Backlogs,
    /// Seals and polls every lane.
    Sealable,
    /// Also sends to the quarantine what this thread cannot seal.
    Everything,
}

pub struct Routes<T>(Table<Arc<Route<T>>>);

impl<T: Item + 'static> Routes<T> {
    pub fn new() -> Self {
        Self(Table::new())
    }

    /// Finds or adds the route of `stream`, for one more user.
    pub fn join(&self, stream: &Arc<dyn Stream>) -> Arc<Route<T>> {
        let id = stream.id();
        let route = self.0.edit(|routes| {
            let index = routes.iter().position(|it| it.id == id).unwrap_or_else(|| {
                routes.push(Arc::new(Route {
                    lane: Lane::new(),
                    begun: AtomicUsize::new(0),
                    ended: AtomicUsize::new(0),
                    id,
                    users: AtomicUsize::new(0),
                    sealer: Mutex::new(None),
                }));
                routes.len() - 1
            });
            routes[index].users.fetch_add(1, Relaxed);
            routes[index].clone()
        });
        if stream.is_owned() {
            // The newest value is the likeliest to reach the stream still.
            let older = lock(&route.sealer).replace(stream.clone());
            drop(older);
        }
        route
    }

    /// Hands `reuse` the items within `reach` that the device has done with.
    pub fn reclaim(
        &self,
        reach: Reach,
        quarantine: Option<&Quarantine<T>>,
        mut reuse: impl FnMut(Vec<Box<T>>),
    ) -> Awaiting {
        let mut awaiting = Awaiting::Nothing;
        let any_finished = self.0.read(|routes| {
            for route in routes {
                if route.reclaim(reach, quarantine, &mut reuse) == Awaiting::Device {
                    awaiting = Awaiting::Device;
                }
            }
            routes.iter().any(|route| route.is_finished())
        });
        if any_finished {
            let finished: Vec<_> =
                self.0.edit(|routes| routes.extract_if(.., |it| it.is_finished()).collect());
            for route in finished {
                // Old lists keep the route for a while, but must not keep its stream.
                let stream = lock(&route.sealer).take();
                drop(stream);
            }
        }
        awaiting
    }

    pub fn len(&self) -> usize {
        self.0.read(<[_]>::len)
    }

    /// The bytes that wait behind any stream.
    pub fn pending(&self) -> usize {
        self.0.read(|routes| routes.iter().map(|route| route.lane.pending()).sum())
    }

    /// How many attempts at staging there have been, unless one is under way or a buffer is behind a
    /// stream. Either will bring memory back without the program's doing anything.
    pub fn at_rest(&self) -> Option<usize> {
        let add = |sum: usize, route: &Arc<Route<T>>| {
            let ended = route.ended.load(Acquire);
            (route.lane.pending() == 0 && route.begun.load(Acquire) == ended)
                .then_some(sum.wrapping_add(ended))
        };
        self.0.read(|routes| routes.iter().try_fold(0, add))
    }
}
