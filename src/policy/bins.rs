//! How many free blocks a thread keeps.
//!
//! A bin doubles at each miss. One that runs empty stops early, since all it needs is room for a
//! batch. One that overflows goes further, so that a program that builds a structure and drops it,
//! over and over, seldom goes to the spans at all.

use super::class::Class;
use super::units::{KIB, MIB};

/// A bin starts this small, since most threads use few blocks of most classes.
const FIRST_BYTES: usize = KIB;

/// Past this many blocks or bytes, a larger refill no longer saves time.
const REFILL_BLOCKS: usize = 128;
const REFILL_BYTES: usize = 16 * KIB;

/// What a bin may hold, unless that is fewer than [`FEWEST_BLOCKS`] and would miss on most calls.
const MOST_BLOCKS: usize = 4096;
const MOST_BYTES: usize = 128 * KIB;
const FEWEST_BLOCKS: usize = 2;

/// Blocks up to this size go home in batches, and larger ones singly.
pub const OUTBOUND_SIZE_MAX: usize = 4 * KIB;

/// The size of those batches, which is also what a tray holds.
pub const OUTBOUND_BLOCKS: usize = 256;

/// What a shard keeps in spare spans.
pub const SPARE_MAX: usize = 4 * MIB;

/// Why a bin is to grow.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Miss {
    Empty,
    Full,
}

/// The capacity of the bin of `class`, or of the outbound bin, after a miss at `capacity`.
/// If the bin can't be swept it stays small, since a thread that sleeps would keep it all.
pub fn next_capacity(class: Option<Class>, capacity: usize, miss: Miss, sweepable: bool) -> usize {
    let Some(size) = class.map(Class::size) else {
        return (4 * capacity).clamp(16, OUTBOUND_BLOCKS);
    };
    let most = match miss {
        _ if !sweepable => (REFILL_BYTES / size).min(REFILL_BLOCKS),
        Miss::Empty => (2 * REFILL_BYTES / size).clamp(1, 2 * REFILL_BLOCKS),
        Miss::Full => (MOST_BYTES / size).clamp(FEWEST_BLOCKS, MOST_BLOCKS),
    };
    most.min(if capacity == 0 { (FIRST_BYTES / size).clamp(1, 16) } else { 2 * capacity })
}

/// How many blocks a flush moves: half, so that the next miss is far off either way.
pub fn flush_batch(capacity: usize) -> usize {
    capacity.div_ceil(2)
}

/// How many blocks of `class` a refill moves.
pub fn refill_batch(class: Class, capacity: usize) -> usize {
    flush_batch(capacity).min((REFILL_BYTES / class.size()).clamp(FEWEST_BLOCKS / 2, REFILL_BLOCKS))
}
