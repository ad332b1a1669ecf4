//! Whether the kernel has transparent huge pages to give.
//!
//! When its free memory is in pieces, each request makes it compact them, mostly in vain. So some
//! requests are checked, and after one that has failed the heap stops asking for a while.

use super::fallback;
use super::settings::{Fact, settings};
use crate::options::HugePages;
use crate::policy::units::{HUGE_PAGE, MIB};
use crate::report::Fallback;
use crate::sys::topology::{Thp, Topology};
use crate::sys::{clock, memory};
use core::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

/// The pause after a failure, in milliseconds. It quadruples with each further one.
const FIRST_PAUSE: u64 = 100;
const LONGEST_PAUSE: u64 = 10_000;

/// A check takes a few microseconds.
const BETWEEN_CHECKS: usize = 16 * MIB;

static PAUSE: AtomicU64 = AtomicU64::new(0);
static PAUSED_UNTIL: AtomicU64 = AtomicU64::new(0);
static UNTIL_CHECK: AtomicUsize = AtomicUsize::new(0);

/// Whether the options and the system allow them. Ones larger than 2 MiB, which Arm kernels with
/// 16 or 64 KiB pages have, would make 32 or 512 MiB resident at a touch.
pub fn are_allowed() -> bool {
    static OFFERED: Fact = Fact::unknown();
    if settings().options.huge_pages == HugePages::Off {
        return false;
    }
    let offered = OFFERED.get(|| {
        let size = Topology::SYSTEM.huge_page_size();
        #[cfg(test)]
        let size = crate::sys::fault::PAGE_SIZES.get().map(|sizes| sizes.1).or(size);
        Topology::SYSTEM.transparent_huge_pages() != Thp::Never
            && size.is_none_or(|size| size <= HUGE_PAGE)
    });
    let allowed = offered && !memory::huge_pages_disabled();
    fallback::note(Fallback::NoHugePages, !allowed || PAUSE.load(Relaxed) > 0);
    allowed
}

/// Whether they are worth asking for now.
pub fn are_available() -> bool {
    are_allowed() && clock::millis() >= PAUSED_UNTIL.load(Relaxed)
}

/// Whether a request for so many `bytes` of them is one to check.
pub fn is_check_due(bytes: usize) -> bool {
    let left = UNTIL_CHECK.load(Relaxed).checked_sub(bytes);
    UNTIL_CHECK.store(left.unwrap_or(BETWEEN_CHECKS), Relaxed);
    left.is_none()
}

/// Records whether the kernel gave one.
pub fn note_outcome(is_given: bool) {
    let pause =
        if is_given { 0 } else { (4 * PAUSE.load(Relaxed)).clamp(FIRST_PAUSE, LONGEST_PAUSE) };
    PAUSE.store(pause, Relaxed);
    if !is_given {
        PAUSED_UNTIL.store(clock::millis() + pause, Relaxed);
        UNTIL_CHECK.store(0, Relaxed);
    }
    fallback::note(Fallback::NoHugePages, !is_given);
}
