//! The one decision on how fresh memory is backed.
//!
//! With no evidence it is what glibc gives: small pages, untouched. A wrong guess then costs speed
//! that glibc never had, and no memory.

use super::units::{CHUNK_MAX, HUGE_PAGE, MIB};

/// A heap gets huge pages once it has this much that is written, so that a partly used one is a
/// small share of it.
const LARGE_HEAP: usize = 4 * HUGE_PAGE;

/// The same where the user has asked for prefaulting.
const LARGE_HEAP_ON_REQUEST: usize = 2 * MIB;

/// How fresh pages are treated.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct Backing {
    /// How many of the first bytes get huge pages.
    pub huge: usize,
    pub prefault: bool,
}

impl Backing {
    /// Only what the program touches becomes resident.
    pub const THIN: Self = Self { huge: 0, prefault: false };

    /// All of it is resident at once.
    pub fn prefaulted(huge: bool) -> Self {
        Self { huge: if huge { usize::MAX } else { 0 }, prefault: true }
    }
}

/// All that the decision rests on.
#[derive(Clone, Copy, Debug)]
pub struct Situation {
    pub bytes: usize,
    /// How many more bytes of this kind the evidence vouches for.
    pub credit: usize,
    /// What the process has added to the heap and is believed to have written, with this request.
    pub written: usize,
    /// The `prefault` option, unless it is `auto`.
    pub forced: Option<bool>,
    /// The pages fill a huge page's place sooner or later, whether or not this request does.
    pub is_packed: bool,
    /// Only a touch by the heap can make sure that a huge page is on its node.
    pub must_place: bool,
    /// The system has memory to spare.
    pub has_room: bool,
}

/// Decides. Whether the kernel `has_huge_pages` is asked only if it matters.
pub fn decide(situation: Situation, has_huge_pages: impl FnOnce() -> bool) -> Backing {
    let Situation { bytes, written, forced, .. } = situation;
    let credit = match forced {
        Some(true) if written >= LARGE_HEAP_ON_REQUEST => usize::MAX,
        None if written >= LARGE_HEAP => situation.credit,
        _ => 0,
    };
    // The start of a block that is larger than any credit is worth huge pages by itself.
    let is_vouched_for = credit >= bytes || (bytes > CHUNK_MAX && credit >= HUGE_PAGE);
    if !is_vouched_for || !situation.has_room {
        return Backing::THIN;
    }
    let is_huge = (situation.is_packed || bytes >= 2 * HUGE_PAGE) && has_huge_pages();
    // A first write to a huge page costs no more than prefaulting it, and leaves it in the CPU's
    // caches. Small pages are cheaper in bulk.
    let prefault = bytes <= CHUNK_MAX && (!is_huge || situation.must_place || forced.is_some());
    let huge = if credit >= bytes { usize::MAX } else { credit };
    Backing { huge: if is_huge { huge } else { 0 }, prefault }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TRUSTED: Situation = Situation {
        bytes: 8 * MIB,
        credit: 64 * MIB,
        written: 64 * MIB,
        forced: None,
        is_packed: true,
        must_place: false,
        has_room: true,
    };

    fn ample(situation: Situation) -> Backing {
        decide(situation, || true)
    }

    #[test]
    fn memory_is_thin_unless_everything_speaks_for_it() {
        assert_eq!(ample(TRUSTED), Backing { huge: usize::MAX, prefault: false });
        assert_eq!(ample(Situation { credit: 7 * MIB, ..TRUSTED }), Backing::THIN);
        assert_eq!(ample(Situation { bytes: MIB, written: 4 * MIB, ..TRUSTED }), Backing::THIN);
        assert_eq!(ample(Situation { forced: Some(false), ..TRUSTED }), Backing::THIN);
        assert_eq!(ample(Situation { has_room: false, ..TRUSTED }), Backing::THIN);
    }

    #[test]
    fn a_huge_block_gets_no_more_than_the_credit_and_is_never_prefaulted() {
        let huge = Situation { bytes: 1024 * MIB, must_place: true, ..TRUSTED };
        assert_eq!(ample(huge), Backing { huge: 64 * MIB, prefault: false });
    }

    #[test]
    fn a_chunk_is_prefaulted_on_request_for_placement_or_on_small_pages() {
        let forced = Situation { forced: Some(true), credit: 0, ..TRUSTED };
        assert_eq!(ample(forced), Backing::prefaulted(true));
        assert_eq!(ample(Situation { must_place: true, ..TRUSTED }), Backing::prefaulted(true));
        assert_eq!(decide(TRUSTED, || false), Backing::prefaulted(false));
    }
}
