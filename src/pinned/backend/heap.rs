//! What the pool asks of the heap, which need not be in use. None of it sets the heap up.

#[cfg(not(target_pointer_width = "64"))]
pub use absent::*;
#[cfg(target_pointer_width = "64")]
pub use present::*;

use crate::options::{HelperMode, Options};
use std::time::Duration;

/// The heap's decay time, or none if it may not run a thread in the background.
pub fn upkeep() -> Option<Duration> {
    let Options { helper, decay, .. } = options();
    (helper != HelperMode::Off).then_some(decay)
}

#[cfg(target_pointer_width = "64")]
mod present {
    pub use crate::process::pinned::{count as count_pinned, forget as forget_pinned};
    pub use crate::process::settings::options;
    use crate::supply::{Level, reclaim};

    /// Whether the machine or a cgroup is so short that the heap would keep no free memory.
    pub fn is_short() -> bool {
        crate::process::budget::read_system().0.to_keep < 0
    }

    /// Has the heap give up all its free memory.
    pub fn make_way() {
        reclaim(Level::Utmost, usize::MAX);
    }
}

/// On 32 bits the system's allocator takes the heap's place.
#[cfg(not(target_pointer_width = "64"))]
mod absent {
    use crate::options::{Config, Options};

    pub fn options() -> Options {
        Options::resolve_telling(&Config::new(), &mut |_| {})
    }

    /// Whether less than an eighth of a limit is left.
    pub fn is_short() -> bool {
        let mut is_short = false;
        crate::sys::headroom::each(|bound| is_short |= bound.available < bound.limit / 8);
        is_short
    }

    pub fn make_way() {}

    pub fn count_pinned(_: isize) {}

    pub fn forget_pinned() {}
}
