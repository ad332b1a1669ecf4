//! How many free blocks a thread keeps.

use super::class::Class;
use super::units::KIB;

/// Past this many, a larger bin no longer saves time.
const MOST_BLOCKS: usize = 256;

/// What a bin of small blocks may hold.
const MOST_BYTES: usize = 32 * KIB;

/// A bin of larger blocks may hold this much if that is no more than [`FEW_BLOCKS`], and always
/// has room for [`FEWEST_BLOCKS`]. With fewer it would miss on most calls.
const FEW_BYTES: usize = 256 * KIB;
const FEW_BLOCKS: usize = 16;
const FEWEST_BLOCKS: usize = 4;

/// A bin starts this small, since most threads use few blocks of most classes.
const FIRST_BYTES: usize = KIB;

/// Blocks up to this size go home in batches, and larger ones singly.
pub const OUTBOUND_SIZE_MAX: usize = 4 * KIB;

/// The size of those batches.
const OUTBOUND_BLOCKS: usize = 256;

/// The capacity of the bin of `class`, or of the outbound bin, after a miss at `capacity`.
pub fn next_capacity(class: Option<Class>, capacity: usize) -> usize {
    let Some(size) = class.map(Class::size) else {
        return (4 * capacity).clamp(16, OUTBOUND_BLOCKS);
    };
    let most =
        (MOST_BYTES / size).clamp((FEW_BYTES / size).clamp(FEWEST_BLOCKS, FEW_BLOCKS), MOST_BLOCKS);
    match capacity {
        0 => (FIRST_BYTES / size).clamp(1, 16),
        _ => most.min(2 * capacity),
    }
}

/// How many blocks a refill or a flush moves: half, so that the next miss is far off either way.
pub fn batch(capacity: usize) -> usize {
    capacity.div_ceil(2)
}
