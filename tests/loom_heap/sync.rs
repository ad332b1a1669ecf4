//! `src/sys/sync.rs` for loom.
//!
//! The heap keeps its atomics in statics and in zeroed memory, where loom's cannot be. So each
//! execution starts with a supply of loom's, all zero, and an atomic is given one on its first use.
//! It is known by its address, and must not move afterwards.

use loom::sync::atomic::AtomicU64 as Word;
use loom::sync::{Condvar, Mutex};
use std::cell::{Cell, RefCell};
use std::ptr;
use std::rc::Rc;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::time::Duration;

pub use loom::sync::atomic::fence;
pub use std::sync::atomic::Ordering;

/// Values that are handed out one to a key.
struct Supply<K, T> {
    keys: RefCell<Vec<K>>,
    values: Vec<T>,
}

impl<K: PartialEq, T: Default> Supply<K, T> {
    fn new(count: usize) -> Self {
        Self { keys: RefCell::default(), values: (0..count).map(|_| T::default()).collect() }
    }

    fn index(&self, key: K) -> usize {
        let mut keys = self.keys.borrow_mut();
        keys.iter().position(|it| *it == key).unwrap_or_else(|| {
            keys.push(key);
            keys.len() - 1
        })
    }

    fn get(&self, key: K) -> &T {
        self.values.get(self.index(key)).expect("the supply is large enough")
    }
}

struct Machine {
    words: Supply<usize, Word>,
    futexes: Supply<usize, (Mutex<()>, Condvar)>,
    /// One for each thread: see [`light_fence`].
    interrupts: Supply<loom::thread::ThreadId, Word>,
    forker: Cell<Option<loom::thread::ThreadId>>,
    refuses_heavy_fences: Cell<bool>,
    stores_by_swapping: Cell<bool>,
}

std::thread_local! {
    // All the threads of a model take turns on one real thread.
    static MACHINE: RefCell<Option<Rc<Machine>>> = const { RefCell::new(None) };
}

fn machine() -> Rc<Machine> {
    MACHINE.with_borrow(|machine| machine.clone().expect("a model is running"))
}

/// Starts an execution.
pub fn reset() {
    MACHINE.set(Some(Rc::new(Machine {
        words: Supply::new(64),
        futexes: Supply::new(4),
        interrupts: Supply::new(3),
        forker: Cell::new(None),
        refuses_heavy_fences: Cell::new(false),
        stores_by_swapping: Cell::new(false),
    })));
}

/// For a model in which a store races with a swap. Loom lets the store fall between the swap and the
/// value that it read, which no processor does. A swap in its place is ordered correctly.
pub fn store_by_swapping() {
    machine().stores_by_swapping.set(true);
}

/// What an atomic can hold.
pub trait Value: Copy {
    fn bits(self) -> u64;
    fn from_bits(bits: u64) -> Self;
}

macro_rules! values {
    ($($integer:ty),+) => {$(
        impl Value for $integer {
            fn bits(self) -> u64 {
                self as u64
            }

            fn from_bits(bits: u64) -> Self {
                bits as Self
            }
        }
    )+};
}

values!(u16, u32, u64, usize);

impl<T> Value for *mut T {
    fn bits(self) -> u64 {
        self.expose_provenance() as u64
    }

    fn from_bits(bits: u64) -> Self {
        ptr::with_exposed_provenance_mut(bits as usize)
    }
}

#[derive(Default)]
pub struct Atomic<T>(T);

// SAFETY: the field is only read.
unsafe impl<T> Sync for Atomic<T> {}
// SAFETY: as above.
unsafe impl<T> Send for Atomic<T> {}

pub type AtomicU16 = Atomic<u16>;
pub type AtomicU64 = Atomic<u64>;
pub type AtomicU32 = Atomic<u32>;
pub type AtomicUsize = Atomic<usize>;
pub type AtomicPtr<T> = Atomic<*mut T>;

impl<T: Value> Atomic<T> {
    pub const fn new(zero: T) -> Self {
        Self(zero)
    }

    fn with<R>(&self, work: impl FnOnce(&Word) -> R) -> R {
        assert_eq!(self.0.bits(), 0, "an atomic starts at zero");
        work(machine().words.get(ptr::from_ref(self).addr()))
    }

    pub fn load(&self, order: Ordering) -> T {
        T::from_bits(self.with(|word| word.load(order)))
    }

    pub fn store(&self, value: T, order: Ordering) {
        match machine().stores_by_swapping.get() {
            true => _ = self.swap(value, order),
            false => self.with(|word| word.store(value.bits(), order)),
        }
    }

    pub fn swap(&self, value: T, order: Ordering) -> T {
        T::from_bits(self.with(|word| word.swap(value.bits(), order)))
    }

    pub fn fetch_add(&self, amount: T, order: Ordering) -> T {
        T::from_bits(self.with(|word| word.fetch_add(amount.bits(), order)))
    }

    pub fn fetch_sub(&self, operand: T, order: Ordering) -> T {
        T::from_bits(self.with(|word| word.fetch_sub(operand.bits(), order)))
    }

    pub fn fetch_max(&self, operand: T, order: Ordering) -> T {
        T::from_bits(self.with(|word| word.fetch_max(operand.bits(), order)))
    }

    pub fn fetch_or(&self, operand: T, order: Ordering) -> T {
        T::from_bits(self.with(|word| word.fetch_or(operand.bits(), order)))
    }

    pub fn fetch_and(&self, operand: T, order: Ordering) -> T {
        T::from_bits(self.with(|word| word.fetch_and(operand.bits(), order)))
    }

    pub fn compare_exchange(&self, old: T, new: T, won: Ordering, lost: Ordering) -> Result<T, T> {
        let result = self.with(|word| word.compare_exchange(old.bits(), new.bits(), won, lost));
        result.map(T::from_bits).map_err(T::from_bits)
    }
}

pub const SPINS: u32 = 1;

/// Never times out, so loom reports a lost wake-up as a deadlock.
pub fn wait(word: &AtomicU32, expected: u32, _: Option<Duration>) {
    let machine = machine();
    let (queue, sleepers) = machine.futexes.get(ptr::from_ref(word).addr());
    let guard = queue.lock().unwrap();
    if word.load(Relaxed) == expected {
        drop(sleepers.wait(guard));
    }
}

pub fn wake(word: &AtomicU32) {
    notify(word, Condvar::notify_one);
}

pub fn wake_all(word: &AtomicU32) {
    notify(word, Condvar::notify_all);
}

fn notify(word: &AtomicU32, how: fn(&Condvar)) {
    let machine = machine();
    let (queue, sleepers) = machine.futexes.get(ptr::from_ref(word).addr());
    let _guard = queue.lock().unwrap();
    how(sleepers);
}

pub fn this_thread() -> u32 {
    2 * machine().interrupts.index(loom::thread::current().id()) as u32 + 2
}

/// `membarrier` interrupts each thread at some point of its program, so each light fence comes
/// wholly before a heavy one or wholly after it. That is all that is modelled: a light fence orders
/// nothing against another thread's light fence, its full fence or its atomics.
pub fn light_fence() {
    machine().interrupts.get(loom::thread::current().id()).fetch_add(1, AcqRel);
}

pub fn heavy_fence() -> bool {
    let machine = machine();
    let is_granted = !heavy_fence_refused();
    for thread in machine.interrupts.values.iter().filter(|_| is_granted) {
        thread.fetch_add(1, AcqRel);
    }
    is_granted
}

pub fn heavy_fence_refused() -> bool {
    machine().refuses_heavy_fences.get()
}

pub fn refuse_heavy_fences() {
    machine().refuses_heavy_fences.set(true);
}

pub fn set_forking(forking: bool) {
    machine().forker.set(forking.then(|| loom::thread::current().id()));
}

pub fn is_forking() -> bool {
    machine().forker.get() == Some(loom::thread::current().id())
}
