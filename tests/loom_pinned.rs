//! Loom models of the pinned pool's lock-free protocols, on the files that ship.

#![cfg(feature = "pinned")]
#![allow(dead_code, unused_imports, unused_macros)]

#[path = "../src/pinned"]
mod pinned {
    pub mod backend {
        mod traits;
        pub use traits::*;
    }
    pub mod cuda {
        pub mod gate;
    }
    pub mod error;
    pub mod lanes {
        pub mod closing;
        pub mod inbox;
        pub mod lane;
        pub mod quarantine;
        pub mod routes;
        pub mod table;
    }
    pub mod pool {
        pub mod shelf;
    }
    pub(crate) use crate::sync;
    pub use error::{Error, ErrorKind};
}

mod sync {
    pub use loom::sync::atomic::{AtomicBool, AtomicUsize, fence};
    pub use loom::sync::{Mutex, MutexGuard};
    use std::sync::atomic::Ordering::{self, SeqCst};

    pub struct AtomicPtr<T>(loom::sync::atomic::AtomicPtr<T>);

    impl<T> AtomicPtr<T> {
        pub fn new(value: *mut T) -> Self {
            Self(loom::sync::atomic::AtomicPtr::new(value))
        }

        /// Loom lets a store fall between another thread's swap and the value which that swap
        /// read, although a swap is atomic. A swap in its place is ordered correctly.
        pub fn store(&self, value: *mut T, order: Ordering) {
            self.0.swap(value, order);
        }
    }

    impl<T> std::ops::Deref for AtomicPtr<T> {
        type Target = loom::sync::atomic::AtomicPtr<T>;

        fn deref(&self) -> &Self::Target {
            &self.0
        }
    }

    /// `membarrier` makes the pair of fences act as two full ones.
    pub fn light_fence() {
        loom::sync::atomic::fence(SeqCst);
    }
    pub use light_fence as heavy_fence;

    pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
        mutex.lock().unwrap()
    }

    /// crossbeam-epoch's atomic pointer. When a list may be freed is that crate's to get right, so
    /// here all last as long as their table.
    pub mod epoch {
        use loom::cell::UnsafeCell;
        use std::sync::atomic::Ordering::{self, Relaxed};

        pub struct Guard;

        pub fn pin() -> Guard {
            Guard
        }

        impl Guard {
            pub unsafe fn defer_destroy<T>(&self, _: Shared<T>) {}
            pub fn flush(&self) {}
        }

        /// Loom objects to a reader that is not ordered after the making of the cell.
        pub struct Owned<T>(Box<UnsafeCell<T>>);

        impl<T> Owned<T> {
            pub fn new(value: T) -> Self {
                Self(Box::new(UnsafeCell::new(value)))
            }
        }

        pub struct Shared<'a, T>(&'a UnsafeCell<T>);

        impl<'a, T> Shared<'a, T> {
            pub unsafe fn deref(&self) -> &'a T {
                // SAFETY: a published value is only read.
                self.0.with(|value| unsafe { &*value })
            }
        }

        #[derive(Default)]
        pub struct Atomic<T> {
            current: loom::sync::atomic::AtomicPtr<UnsafeCell<T>>,
            all: std::sync::Mutex<Vec<Owned<T>>>,
        }

        impl<T> Atomic<T> {
            pub fn new(value: T) -> Self {
                let atomic = Self { current: Default::default(), all: Default::default() };
                atomic.current.swap(atomic.keep(Owned::new(value)), Relaxed);
                atomic
            }

            fn keep(&self, value: Owned<T>) -> *mut UnsafeCell<T> {
                let address = (&raw const *value.0).cast_mut();
                self.all.lock().unwrap().push(value);
                address
            }

            pub fn load(&self, order: Ordering, _: &Guard) -> Shared<'_, T> {
                // SAFETY: `all` keeps every value.
                Shared(unsafe { &*self.current.load(order) })
            }

            pub fn swap(&self, value: Owned<T>, order: Ordering, _: &Guard) -> Shared<'_, T> {
                // SAFETY: as above.
                Shared(unsafe { &*self.current.swap(self.keep(value), order) })
            }

            pub unsafe fn into_owned(self) -> Self {
                self
            }
        }
    }
}

use loom::cell::UnsafeCell;
use loom::thread;
use pinned::backend::{Event, Stream, StreamId};
use pinned::cuda::gate::Gate;
use pinned::error::{Error, ErrorKind};
use pinned::lanes::closing::Closing;
use pinned::lanes::inbox::{Item, Link};
use pinned::lanes::lane::Lane;
use pinned::lanes::quarantine::Quarantine;
use pinned::lanes::routes::{Reach, Routes};
use pinned::lanes::{inbox, table};
use pinned::pool::shelf::{Pushed, Shelf};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use sync::AtomicUsize;

fn model(run: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(3);
    builder.check(run);
}

/// A block. Loom objects if two threads reach its contents with no ordering between them.
struct Block(UnsafeCell<usize>, Link<Self>);

// SAFETY: loom checks every access.
unsafe impl Send for Block {}

impl Block {
    fn new(value: usize) -> Box<Self> {
        let block = Box::new(Self(UnsafeCell::new(0), Link::NONE));
        // SAFETY: loom checks the access.
        block.0.with_mut(|cell| unsafe { *cell = value });
        block
    }

    fn value(&self) -> usize {
        // SAFETY: loom checks the access.
        self.0.with_mut(|cell| unsafe { *cell })
    }
}

impl Item for Block {
    fn link(&mut self) -> &mut Link<Self> {
        &mut self.1
    }

    fn bytes(&self) -> usize {
        1
    }
}

fn values(blocks: impl IntoIterator<Item = Box<Block>>) -> Vec<usize> {
    blocks.into_iter().map(|block| block.value()).collect()
}

fn sorted<const N: usize>(parts: [Vec<usize>; N]) -> Vec<usize> {
    let mut all = parts.concat();
    all.sort_unstable();
    all
}

#[test]
fn a_cached_block_goes_to_the_owner_or_to_one_raider() {
    model(|| {
        let shelf = Arc::new(Shelf::<Block, 1>::new(|_| 3));
        let raiders =
            [shelf.clone(), shelf.clone()].map(|it| thread::spawn(move || values(it.raid())));
        let push = |value| assert!(matches!(shelf.push(0, Block::new(value)), Pushed::Kept));
        push(1);
        push(2);
        let popped = values(shelf.pop(0));
        push(3);
        let [first, second] = raiders.map(|raider| raider.join().unwrap());
        let left = values(std::iter::from_fn(|| shelf.pop(0)));
        assert_eq!(sorted([popped, first, second, left]), [1, 2, 3]);
    });
}

#[test]
fn no_block_stays_on_a_closed_shelf() {
    model(|| {
        let shelf = Arc::new(Shelf::<Block, 1>::new(|_| 1));
        let owned = shelf.clone();
        let owner = thread::spawn(move || match owned.push(0, Block::new(1)) {
            Pushed::TooLate => values(owned.raid()),
            _ => Vec::new(),
        });
        Shelf::close([&*shelf], true);
        assert_eq!(sorted([values(shelf.raid()), owner.join().unwrap()]), [1]);
    });
}

/// A stream whose pieces of work are numbered from one. A block's value is that of its work.
#[derive(Clone)]
struct Device(Arc<Counters>);

struct Counters {
    queued: AtomicUsize,
    done: AtomicUsize,
    /// How many more calls succeed before one fails.
    fuse: AtomicUsize,
}

impl Device {
    fn new(fuse: usize) -> Self {
        let [queued, done, fuse] = [0, 0, fuse].map(AtomicUsize::new);
        Self(Arc::new(Counters { queued, done, fuse }))
    }

    fn queue_work(&self) -> Box<Block> {
        Block::new(self.0.queued.fetch_add(1, AcqRel) + 1)
    }

    fn finish(&self, work: usize) {
        self.0.done.store(work, Release);
    }

    /// Seals and polls, and checks that the work on each block that comes out is done.
    fn reclaim(&self, lane: &Lane<Block>) -> Vec<usize> {
        let _ = lane.seal(self);
        let mut reused = Vec::new();
        lane.poll(true, |blocks| reused.extend(values(blocks)));
        let done = self.0.done.load(Acquire);
        assert!(reused.iter().all(|&work| work <= done), "a block was reused too soon");
        reused
    }
}

// SAFETY: a mark holds the number of the last work that was queued.
unsafe impl Stream for Device {
    fn id(&self) -> StreamId {
        StreamId::new(0, 0, 0)
    }

    fn is_owned(&self) -> bool {
        true
    }

    fn check(&self) -> Result<(), Error> {
        match self.0.fuse.fetch_sub(1, Relaxed) {
            0 => Err(Error::new(ErrorKind::Device, "made to fail")),
            _ => Ok(()),
        }
    }

    fn record(&self) -> Result<Box<dyn Event>, Error> {
        self.check()?;
        Ok(Box::new(Mark(self.clone(), self.0.queued.load(Acquire))))
    }

    unsafe fn upload(&self, _: NonNull<[u8]>, _: u64) -> Result<(), Error> {
        unreachable!("a lane copies nothing")
    }

    unsafe fn download(&self, _: u64, _: NonNull<[u8]>) -> Result<(), Error> {
        unreachable!("a lane copies nothing")
    }
}

struct Mark(Device, usize);

// SAFETY: it compares with the number of the last work that was done.
unsafe impl Event for Mark {
    fn is_done(&self) -> Result<bool, Error> {
        self.0.check()?;
        Ok(self.0.0.done.load(Acquire) >= self.1)
    }

    fn wait(&self) -> Result<(), Error> {
        unreachable!("a lane never waits")
    }
}

#[test]
fn a_block_leaves_its_lane_once_and_only_after_its_work() {
    // The first record or query fails, or the second, or none.
    for fuse in [0, 1, usize::MAX] {
        model(move || {
            let (lane, device) = (Arc::new(Lane::new()), Device::new(fuse));
            lane.push(device.queue_work());
            device.finish(1);
            let shared = (lane.clone(), device.clone());
            let other = thread::spawn(move || shared.1.reclaim(&shared.0));
            lane.push(device.queue_work());
            let (ours, theirs) = (device.reclaim(&lane), other.join().unwrap());
            device.finish(2);
            let rest = [(); 2].map(|()| device.reclaim(&lane)).concat();
            assert_eq!(sorted([ours, theirs, rest]), [1, 2]);
            assert_eq!(lane.pending(), 0);
        });
    }
}

#[test]
fn two_threads_release_on_one_stream_while_a_third_reclaims() {
    model(|| {
        let (lane, device) = (Arc::new(Lane::new()), Device::new(usize::MAX));
        let releasers = [true, false].map(|has_own_event| {
            let (lane, device) = (lane.clone(), device.clone());
            thread::spawn(move || {
                let block = device.queue_work();
                match has_own_event {
                    true => lane.push_behind(lane.mark(&device).unwrap(), block),
                    false => _ = lane.push(block),
                }
            })
        });
        assert_eq!(device.reclaim(&lane), []);
        releasers.into_iter().for_each(|releaser| releaser.join().unwrap());
        assert_eq!(lane.pending(), 2);
        device.finish(2);
        assert_eq!(sorted([device.reclaim(&lane)]), [1, 2]);
    });
}

#[test]
fn a_route_leaves_the_table_only_without_a_user_or_a_block() {
    model(|| {
        let (routes, device) = (Arc::new(Routes::<Block>::new()), Device::new(usize::MAX));
        let stream: Arc<dyn Stream> = Arc::new(device.clone());
        // The route is about to be swept when its stream is joined again.
        routes.join(&stream).leave();
        let shared = routes.clone();
        let sweeper = thread::spawn(move || {
            shared.reclaim(Reach::Unused, None, |blocks| assert!(blocks.is_empty()))
        });
        let route = routes.join(&stream);
        route.lane.push(device.queue_work());
        route.leave();
        sweeper.join().unwrap();

        device.finish(1);
        let mut reused = Vec::new();
        routes.reclaim(Reach::Sealable, None, |blocks| reused.extend(values(blocks)));
        assert_eq!((reused, routes.len()), (vec![1], 0));
        assert_eq!(Arc::strong_count(&stream), 1, "a route that has left keeps its stream");
    });
}

#[test]
fn a_table_loses_no_edit_and_shows_a_reader_only_whole_lists() {
    model(|| {
        let table = Arc::new(table::Table::new());
        let add = |table: &table::Table<usize>| table.edit(|rows| rows.push(rows.len()));
        let (written, read) = (table.clone(), table.clone());
        let writer = thread::spawn(move || add(&written));
        // On this thread the read would come first, and loom would never try it later.
        let reader = thread::spawn(move || read.read(<[_]>::to_vec));
        add(&table);
        assert!([0, 1].starts_with(&reader.join().unwrap()));
        writer.join().unwrap();
        assert_eq!(table.read(<[_]>::to_vec), [0, 1]);
    });
}

#[test]
fn an_inbox_loses_nothing_between_two_writers_and_a_reader() {
    model(|| {
        let inbox = Arc::new(inbox::Inbox::new());
        let writers = [1, 2].map(|value| {
            let inbox = inbox.clone();
            thread::spawn(move || inbox.push(Block::new(value)))
        });
        let early = values(inbox.take_all());
        writers.into_iter().for_each(|writer| writer.join().unwrap());
        assert_eq!(sorted([early, values(inbox.take_all())]), [1, 2]);
    });
}

#[test]
fn a_block_that_cannot_be_sealed_leaves_once_by_its_lane_or_by_the_quarantine() {
    model(|| {
        // The first record fails, whichever thread makes it.
        let (routes, device) = (Arc::new(Routes::<Block>::new()), Device::new(0));
        let quarantine = Arc::new(Quarantine::new());
        let route = routes.join(&(Arc::new(device.clone()) as _));
        route.lane.push(device.queue_work());
        let shared = (routes.clone(), quarantine.clone());
        let sweeper = thread::spawn(move || {
            shared
                .0
                .reclaim(Reach::Everything, Some(&shared.1), |blocks| assert!(blocks.is_empty()))
        });
        route.lane.push(device.queue_work());
        let _ = route.lane.seal(&device);
        // An evicted block is counted in the quarantine before it is no longer counted here.
        assert!(route.lane.pending() + quarantine.bytes() >= 2);
        sweeper.join().unwrap();

        device.finish(2);
        let mut fenced = Vec::new();
        quarantine.discharge(quarantine.take_all(), |blocks| fenced = values(blocks));
        assert_eq!(sorted([device.reclaim(&route.lane), fenced]), [1, 2]);
        assert_eq!(route.lane.pending() + quarantine.bytes(), 0);
    });
}

#[test]
fn a_block_that_is_dropped_as_its_pool_closes_is_noticed() {
    model(|| {
        let shared = Arc::new((Closing::default(), Quarantine::new()));
        let theirs = shared.clone();
        let dropper = thread::spawn(move || {
            theirs.1.admit(Block::new(1));
            theirs.0.is_closed()
        });
        shared.0.close();
        let is_found = shared.1.bytes() == 1 && values(shared.1.take_all()) == [1];
        assert!(dropper.join().unwrap() || is_found);
    });
}

#[test]
fn no_call_overlaps_the_drivers_end() {
    model(|| {
        let shared = Arc::new((Gate(AtomicUsize::new(0)), Driver(Block::new(1))));
        let callers = [shared.clone(), shared.clone()]
            .map(|it| thread::spawn(move || it.0.enter().map(|_pass| it.1.call())));
        shared.0.shut();
        if shared.0.is_shut_and_empty() {
            shared.1.0.value();
        }
        callers.into_iter().for_each(|caller| _ = caller.join().unwrap());
        assert!(shared.0.is_shut_and_empty());
    });
}

/// Calls only read it, and its end writes it.
struct Driver(Box<Block>);

// SAFETY: loom checks every access.
unsafe impl Sync for Driver {}

impl Driver {
    fn call(&self) {
        self.0.0.with(|_| ());
    }
}
