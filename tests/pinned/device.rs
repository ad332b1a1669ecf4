//! A test device, which is as awkward as a GPU is allowed to be.
//!
//! A thread of its own carries out each copy some time after it was queued, and picks among the
//! streams at random. A stream can be stalled, as behind a long kernel. Any call can be made to
//! fail. The device notes each breach of a real driver's rules, and `assert_sound` reports them.

use numaheap::pinned::{
    Backend, DeviceRange, Error, ErrorKind, Event, PinnedPool, PinnedStream, PoolBuilder, Stream,
    StreamId,
};
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread::{self, ThreadId};
use std::time::Duration;

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Call {
    Pin,
    Unpin,
    Fence,
    Check,
    Record,
    Upload,
    Download,
    Query,
    Wait,
}

/// The driver, and through it any number of devices.
#[derive(Clone)]
pub struct Driver(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
    /// Every call and every drop, readable without the lock.
    entries: AtomicUsize,
    has_fence: AtomicBool,
}

type Fault = Box<dyn FnMut(Call) -> bool + Send>;

#[derive(Default)]
struct State {
    regions: Vec<Range<usize>>,
    queues: BTreeMap<u64, Queue>,
    memory: Vec<Vec<u8>>,
    log: Vec<(Call, ThreadId)>,
    fault: Option<Fault>,
    breaches: Vec<String>,
    live_streams: usize,
    live_events: usize,
    most_pinned: usize,
}

#[derive(Default)]
struct Queue {
    copies: VecDeque<Copy>,
    done: usize,
    stalled: bool,
    capturing: bool,
}

struct Copy {
    host: Range<usize>,
    device: usize,
    is_upload: bool,
}

impl State {
    fn pinned(&self) -> usize {
        self.regions.iter().map(Range::len).sum()
    }

    fn copies(&self) -> impl Iterator<Item = &Copy> {
        self.queues.values().flat_map(|queue| &queue.copies)
    }

    /// Carries out one copy of any stream that can run.
    fn step(&mut self, random: &mut fastrand::Rng) -> bool {
        let ready = self.queues.values_mut().filter(|it| !it.stalled && !it.copies.is_empty());
        let Some(queue) = random.choice(ready.collect::<Vec<_>>()) else {
            return false;
        };
        let Copy { host, device, is_upload } = queue.copies.pop_front().unwrap();
        let (from, to) = if is_upload { (host.start, device) } else { (device, host.start) };
        let to = ptr::with_exposed_provenance_mut::<u8>(to);
        // SAFETY: whoever queued the copy promised that both ranges are valid until it is done.
        unsafe { to.copy_from(ptr::with_exposed_provenance(from), host.len()) };
        queue.done += 1;
        true
    }
}

impl Driver {
    pub fn new() -> Self {
        let shared = Arc::new(Shared::default());
        let engine = Arc::downgrade(&shared);
        thread::spawn(move || {
            let mut random = fastrand::Rng::with_seed(7);
            while let Some(shared) = engine.upgrade() {
                thread::sleep(Duration::from_micros(random.u64(..100)));
                let mut state = shared.state.lock().unwrap();
                if (0..random.u32(1..16)).filter(|_| state.step(&mut random)).count() > 0 {
                    shared.changed.notify_all();
                } else {
                    drop(shared.changed.wait_timeout(state, Duration::from_millis(50)));
                }
            }
        });
        Self(shared)
    }

    /// One whose pools hold dropped buffers back, as CUDA's do.
    pub fn with_fence() -> Self {
        let driver = Self::new();
        driver.0.has_fence.store(true, SeqCst);
        driver
    }

    pub fn builder(&self) -> PoolBuilder {
        PinnedPool::builder().backend(self.clone())
    }

    pub fn pool(&self, max_size: usize) -> PinnedPool {
        self.builder().max_size(max_size).build().unwrap()
    }

    pub fn stream(&self, device: u32) -> Control {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let id = StreamId::new(device, device.into(), NEXT.fetch_add(1, SeqCst));
        self.state().queues.insert(id.stream, Queue::default());
        Control { driver: self.clone(), id }
    }

    /// Zeroed device memory, which lasts as long as the driver.
    pub fn memory(&self, len: usize) -> Memory {
        let mut bytes = vec![0; len];
        let address = bytes.as_mut_ptr().expose_provenance();
        self.state().memory.push(bytes);
        Memory { driver: self.clone(), address, len }
    }

    /// Makes each later call fail for which `fault` is true.
    pub fn fail(&self, fault: impl FnMut(Call) -> bool + Send + 'static) {
        self.state().fault = Some(Box::new(fault));
    }

    /// How many values refer to the driver. A pool's back end is one.
    pub fn holders(&self) -> usize {
        Arc::strong_count(&self.0)
    }

    pub fn heal(&self) {
        self.state().fault = None;
    }

    /// Waits for all streams that are not stalled.
    pub fn synchronize(&self) {
        self.wait_until(|state| state.queues.values().all(|it| it.stalled || it.copies.is_empty()));
    }

    pub fn count(&self, call: Call) -> usize {
        self.state().log.iter().filter(|(it, _)| *it == call).count()
    }

    pub fn calls_on_this_thread(&self) -> usize {
        self.state().log.iter().filter(|(_, it)| *it == thread::current().id()).count()
    }

    pub fn entries(&self) -> usize {
        self.0.entries.load(SeqCst)
    }

    pub fn pinned(&self) -> usize {
        self.state().pinned()
    }

    pub fn most_pinned(&self) -> usize {
        self.state().most_pinned
    }

    pub fn live_streams_and_events(&self) -> (usize, usize) {
        let state = self.state();
        (state.live_streams, state.live_events)
    }

    /// Whether a copy that has yet to run will touch any of `bytes`.
    pub fn will_touch(&self, bytes: &[u8]) -> bool {
        let start = bytes.as_ptr().addr();
        self.state().copies().any(|copy| overlap(&copy.host, &(start..start + bytes.len())))
    }

    #[track_caller]
    pub fn assert_sound(&self) {
        assert_eq!(self.state().breaches.clone(), [""; 0]);
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap()
    }

    fn wait_until(&self, holds: impl Fn(&State) -> bool) {
        drop(self.0.changed.wait_while(self.state(), |state| !holds(state)));
    }

    fn enter(&self) -> MutexGuard<'_, State> {
        self.0.entries.fetch_add(1, SeqCst);
        self.state()
    }

    fn call(&self, call: Call) -> Result<MutexGuard<'_, State>, Error> {
        let mut state = self.enter();
        state.log.push((call, thread::current().id()));
        match state.fault.as_mut().is_some_and(|fault| fault(call)) {
            true => Err(Error::new(ErrorKind::Device, format!("{call:?} was made to fail"))),
            false => Ok(state),
        }
    }
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

fn addresses(bytes: NonNull<[u8]>) -> Range<usize> {
    let start = bytes.as_ptr().expose_provenance();
    start..start + bytes.len()
}

// SAFETY: it only keeps a list.
unsafe impl Backend for Driver {
    unsafe fn pin(&self, region: NonNull<[u8]>) -> Result<(), Error> {
        let (mut state, region) = (self.call(Call::Pin)?, addresses(region));
        if state.regions.iter().any(|other| overlap(other, &region)) {
            state.breaches.push("memory was unmapped while pinned, or pinned twice".into());
        }
        state.regions.push(region);
        state.most_pinned = state.most_pinned.max(state.pinned());
        Ok(())
    }

    /// Like `cuMemHostUnregister`, it waits for every stream.
    unsafe fn unpin(&self, region: NonNull<[u8]>) -> Result<(), Error> {
        let (mut state, region) = (self.call(Call::Unpin)?, addresses(region));
        if state.copies().any(|copy| overlap(&copy.host, &region)) {
            state.breaches.push("a region was unpinned under a copy".into());
        }
        if !state.regions.contains(&region) {
            state.breaches.push("what was unpinned is not what was pinned".into());
        }
        drop(state);
        self.wait_until(|state| state.copies().next().is_none());
        self.state().regions.retain(|other| *other != region);
        Ok(())
    }

    fn has_fence(&self) -> bool {
        self.0.has_fence.load(SeqCst)
    }

    fn fence(&self) -> Result<(), Error> {
        let state = self.call(Call::Fence)?;
        let end = |(&id, queue): (&u64, &Queue)| (id, queue.done + queue.copies.len());
        let ends = Vec::from_iter(state.queues.iter().map(end));
        drop(state);
        self.wait_until(|state| ends.iter().all(|(id, end)| state.queues[id].done >= *end));
        Ok(())
    }
}

pub struct Memory {
    driver: Driver,
    address: usize,
    len: usize,
}

impl Memory {
    pub fn all<T: bytemuck::Pod>(&self) -> DeviceRange<T> {
        // SAFETY: the memory lasts as long as the driver, which every stream holds.
        unsafe { DeviceRange::new(self.address as u64, self.len / size_of::<T>()) }
    }

    /// What is there now.
    pub fn contents(&self) -> Vec<u8> {
        let state = self.driver.state();
        state.memory.iter().find(|it| it.as_ptr().addr() == self.address).unwrap().clone()
    }
}

/// A test's own hold on a stream.
#[derive(Clone)]
pub struct Control {
    driver: Driver,
    id: StreamId,
}

impl Control {
    /// The stream as one that the pool may keep, or as a borrowed handle.
    pub fn handle(&self, is_owned: bool) -> Handle {
        self.driver.state().live_streams += 1;
        Handle { control: self.clone(), is_owned, panics: Arc::default() }
    }

    pub fn join(&self, pool: &PinnedPool) -> PinnedStream {
        pool.stream(self.handle(true)).unwrap()
    }

    pub fn stall(&self, stalled: bool) {
        self.queue(&mut self.driver.state()).stalled = stalled;
        self.driver.0.changed.notify_all();
    }

    pub fn capture(&self, capturing: bool) {
        self.queue(&mut self.driver.state()).capturing = capturing;
    }

    /// Queues a copy behind the pool's back, as a program with a kernel of its own would.
    ///
    /// # Safety
    /// `from` stays as it is until the copy is done.
    pub unsafe fn upload(&self, from: &[u8], to: &Memory) {
        assert_eq!(from.len(), to.len);
        self.push(&mut self.driver.state(), from.into(), to.address as u64, true);
    }

    fn queue<'a>(&self, state: &'a mut State) -> &'a mut Queue {
        state.queues.get_mut(&self.id.stream).unwrap()
    }

    fn call(&self, call: Call) -> Result<MutexGuard<'_, State>, Error> {
        let mut state = self.driver.call(call)?;
        if !self.queue(&mut state).capturing {
            return Ok(state);
        }
        if matches!(call, Call::Upload | Call::Download) {
            state.breaches.push("a copy was captured".into());
        }
        Err(Error::new(ErrorKind::Capturing, "the stream is under graph capture"))
    }

    fn push(&self, state: &mut State, host: NonNull<[u8]>, device: u64, is_upload: bool) {
        let host = addresses(host);
        if !state.regions.iter().any(|it| it.start <= host.start && host.end <= it.end) {
            state.breaches.push("a copy does not lie in one registration".into());
        }
        self.queue(state).copies.push_back(Copy { host, device: device as usize, is_upload });
        self.driver.0.changed.notify_all();
    }
}

pub struct Handle {
    control: Control,
    is_owned: bool,
    /// While this is set, `record` panics.
    pub panics: Arc<AtomicBool>,
}

// SAFETY: a mark counts all the copies that were queued before it.
unsafe impl Stream for Handle {
    fn id(&self) -> StreamId {
        self.control.id
    }

    fn is_owned(&self) -> bool {
        self.is_owned
    }

    fn check(&self) -> Result<(), Error> {
        self.control.call(Call::Check).map(drop)
    }

    fn record(&self) -> Result<Box<dyn Event>, Error> {
        assert!(!self.panics.load(SeqCst), "this panic is expected");
        let mut state = self.control.call(Call::Record)?;
        state.live_events += 1;
        let queue = self.control.queue(&mut state);
        Ok(Box::new(Mark { control: self.control.clone(), after: queue.done + queue.copies.len() }))
    }

    unsafe fn upload(&self, from: NonNull<[u8]>, to: u64) -> Result<(), Error> {
        self.control.push(&mut *self.control.call(Call::Upload)?, from, to, true);
        Ok(())
    }

    unsafe fn download(&self, from: u64, to: NonNull<[u8]>) -> Result<(), Error> {
        self.control.push(&mut *self.control.call(Call::Download)?, to, from, false);
        Ok(())
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.control.driver.enter().live_streams -= 1;
    }
}

struct Mark {
    control: Control,
    after: usize,
}

impl Mark {
    fn has_passed(&self, state: &State) -> bool {
        state.queues[&self.control.id.stream].done >= self.after
    }
}

// SAFETY: copies are made and counted under the lock that these calls take.
unsafe impl Event for Mark {
    fn is_done(&self) -> Result<bool, Error> {
        Ok(self.has_passed(&*self.control.driver.call(Call::Query)?))
    }

    fn wait(&self) -> Result<(), Error> {
        drop(self.control.driver.call(Call::Wait)?);
        self.control.driver.wait_until(|state| self.has_passed(state));
        Ok(())
    }
}

impl Drop for Mark {
    fn drop(&mut self) {
        self.control.driver.enter().live_events -= 1;
    }
}
