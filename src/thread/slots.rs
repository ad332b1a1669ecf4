//! A thread's few slots for chunks.
//!
//! A slot is one word: a chunk's address, with its length in the low bits, or zero. Only the owner
//! fills a slot, and only an empty one, so a plain store does. Anyone may empty it, with a swap.

use crate::sys::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sys::sync::{AtomicU32, AtomicUsize};

/// Enough for a loop that holds a few buffers at once.
const SLOTS: usize = 4;

/// A chunk's address has these bits clear, and its length in pages fits in them.
pub const LENGTH_BITS: usize = 0x7ff;

/// A chunk in a slot.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct Chunk(usize);

impl Chunk {
    #[inline]
    pub fn new(address: usize, pages: usize) -> Self {
        debug_assert!(address & LENGTH_BITS == 0 && (1..=LENGTH_BITS).contains(&pages));
        Self(address | pages)
    }

    #[inline]
    pub fn address(self) -> usize {
        self.0 & !LENGTH_BITS
    }

    #[inline]
    pub fn pages(self) -> usize {
        self.0 & LENGTH_BITS
    }
}

/// All zeroes is empty and closed.
#[derive(Default)]
pub struct Slots {
    /// How many slots may be filled. Each miss opens one, so a thread that only frees keeps nothing.
    open: AtomicU32,
    words: [AtomicUsize; SLOTS],
}

impl Slots {
    /// Takes a chunk that `suits`. An empty slot looks like a chunk of no pages at address zero.
    /// Only the owner calls this.
    #[inline]
    pub fn take(&self, suits: impl Fn(Chunk) -> bool) -> Option<Chunk> {
        let word = self.words.iter().find(|word| suits(Chunk(word.load(Relaxed))))?;
        // Only this thread fills slots, so the word is what it was or zero.
        Some(Chunk(word.swap(0, Acquire))).filter(|chunk| chunk.0 != 0)
    }

    /// Keeps `chunk`, if an open slot is empty. Only the owner calls this.
    #[inline]
    pub fn put(&self, chunk: Chunk) -> bool {
        let empty = self.words.iter().position(|word| word.load(Relaxed) == 0);
        let open = empty.filter(|&index| index < self.open.load(Relaxed) as usize);
        open.map(|index| self.words[index].store(chunk.0, Release)).is_some()
    }

    /// Takes every chunk. Anyone may call this.
    pub fn drain(&self) -> impl Iterator<Item = Chunk> {
        let full = self.words.iter().filter(|word| word.load(Relaxed) != 0);
        full.map(|word| Chunk(word.swap(0, Acquire))).filter(|chunk| chunk.0 != 0)
    }

    /// Opens one more slot, and says whether all were closed.
    pub fn open_one(&self) -> bool {
        (self.open.load(Relaxed) as usize) < SLOTS && self.open.fetch_add(1, Relaxed) == 0
    }

    pub fn close(&self) {
        self.open.swap(0, Relaxed);
    }

    /// Whether the slots are empty, and stay so until one is opened.
    pub fn are_spent(&self) -> bool {
        self.open.load(Relaxed) == 0 && self.pages() == 0
    }

    pub fn pages(&self) -> usize {
        self.words.iter().map(|word| Chunk(word.load(Relaxed)).pages()).sum()
    }
}
