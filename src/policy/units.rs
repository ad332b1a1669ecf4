//! The units that memory is managed in, and the sizes at which its treatment changes.

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const GIB: usize = 1 << 30;

/// The unit of runs. Rounding to it costs at most 12.5% above [`SMALL_MAX`] and 3.1% above
/// 1 MiB, and the pages of a frame fill one 64-bit word.
pub const PAGE: usize = 32 * KIB;

/// The unit of mapping and of huge-page advice: one huge page on x86-64 and on most Arm kernels.
pub const FRAME: usize = 2 * MIB;

pub const PAGES_PER_FRAME: usize = FRAME / PAGE;

/// The size and alignment of a region. Several still fit under valgrind and in a 39-bit address
/// space, and a terabyte takes few enough to search in turn.
pub const REGION: usize = 16 * GIB;

/// The start of a region that is set aside for metadata. Frames follow, aligned for 1 GiB pages.
pub const PREAMBLE: usize = GIB;

pub const FRAMES_PER_REGION: usize = (REGION - PREAMBLE) / FRAME;

/// Blocks up to this size come from spans, and larger ones are runs.
pub const SMALL_MAX: usize = 256 * KIB;

/// Blocks up to this size are prefaulted and cached by threads. Larger ones are often capacity
/// that is never used.
pub const CHUNK_MAX: usize = 32 * MIB;

/// Blocks from this size on start on a frame, so that the kernel can move their huge pages whole.
pub const FRAME_ALIGNED_MIN: usize = 128 * MIB;

/// Blocks from this size on are copied whole by `realloc` only into pages that are resident anyway.
/// Below it, a copy that leaves the old block resident is what spares a repeated workload its faults.
pub const MOVE_MIN: usize = 256 * MIB;

/// A block whose size and alignment add up to more than this gets a mapping of its own, since
/// it would leave little of a region to any other.
pub const RUN_MAX: usize = 12 * GIB;

/// The first frames of an arena stay on small pages, so that a small program stays small.
pub const NURSERY_FRAMES: usize = 4;

/// An arena that has handed out this much is no longer a small program's. The nursery is larger,
/// since the spans of many classes are mostly untouched.
pub const NURSERY_HELD_MAX: usize = 3 * MIB / 2;

/// A length in pages.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Debug, Default)]
pub struct Pages(pub usize);

impl Pages {
    /// The fewest pages, and at least one, that hold `bytes`.
    #[inline]
    pub const fn holding(bytes: usize) -> Self {
        Self(bytes.saturating_sub(1) / PAGE + 1)
    }

    #[inline]
    pub const fn bytes(self) -> usize {
        self.0 * PAGE
    }
}
