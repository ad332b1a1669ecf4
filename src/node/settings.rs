//! What is decided once for the process: the options, and what follows from them and the machine.

use crate::node::fallback;
use crate::node::placement::Plan;
use crate::options::{Config, HugePages, Options};
use crate::policy::decay::Decay;
use crate::policy::units::{FRAME, GIB};
use crate::report::Fallback;
use crate::sys::ids::CpuSet;
use crate::sys::topology::{Thp, Topology};
use crate::sys::{headroom, memory, thread};
use core::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};
use std::sync::OnceLock;

pub struct Settings {
    pub options: Options,
    pub plan: Plan,
    pub decay: Decay,
    /// The CPUs that the main thread had when the heap was first used.
    pub cpus: CpuSet,
    pub page_size: usize,
}

static SETTINGS: OnceLock<Settings> = OnceLock::new();

/// Decides the settings, unless that has been done.
pub fn decide(config: &Config) -> &'static Settings {
    SETTINGS.get_or_init(|| {
        let options = Options::resolve(config);
        Settings {
            plan: Plan::new(&options.placement),
            decay: Decay::new(options.decay),
            cpus: thread::affinity().unwrap_or(CpuSet::EMPTY),
            page_size: memory::page_size(),
            options,
        }
    })
}

#[inline]
pub fn settings() -> &'static Settings {
    decide(const { &Config::new() })
}

/// The page size of the hugetlb pool to use, if any.
pub fn hugetlb_size() -> Option<usize> {
    match settings().options.huge_pages {
        HugePages::Hugetlb2M => Some(FRAME),
        HugePages::Hugetlb1G => Some(GIB),
        HugePages::Transparent | HugePages::Off => None,
    }
}

/// Whether to ask for transparent huge pages. Ones larger than a frame, which Arm kernels with
/// 16 or 64 KiB pages have, would make 32 or 512 MiB resident at a touch.
pub fn wants_huge_pages() -> bool {
    static OFFERED: Fact = Fact::unknown();
    if settings().options.huge_pages == HugePages::Off {
        return false;
    }
    let offered = OFFERED.get(|| {
        let size = Topology::SYSTEM.huge_page_size();
        #[cfg(test)]
        let size = crate::sys::fault::PAGE_SIZES.get().map(|sizes| sizes.1).or(size);
        Topology::SYSTEM.transparent_huge_pages() != Thp::Never
            && size.is_none_or(|size| size <= FRAME)
    });
    let usable = offered && !memory::huge_pages_disabled();
    fallback::note(Fallback::NoHugePages, !usable);
    usable
}

/// Whether `MAP_POPULATE`, which faults pages in before any advice or policy can be given, yields
/// the pages that are wanted anyway.
pub fn populates_on_mapping(huge: bool) -> bool {
    !huge
        && !settings().plan.has_choice()
        && Topology::SYSTEM.transparent_huge_pages() != Thp::Always
}

/// Whether mappings cost something even while they are untouched.
pub fn addresses_are_scarce() -> bool {
    static STRICT: Fact = Fact::unknown();
    MAPPINGS_ARE_LOCKED.load(Relaxed)
        || memory::address_space_limit().is_some()
        || STRICT.get(headroom::overcommit_is_strict)
}

static MAPPINGS_ARE_LOCKED: AtomicBool = AtomicBool::new(false);

/// Learns from an untouched mapping whether `mlockall` is in force, which no call reports.
pub fn note_fresh_mapping(start: usize) {
    let mut report = [0];
    let is_resident = memory::residency(start, &mut report).is_ok() && report[0] & 1 != 0;
    MAPPINGS_ARE_LOCKED.store(is_resident, Relaxed);
}

/// Something read from the system at first need, which a small program never has. Threads that
/// race both read it, so that none waits for another, and `fork` finds no one in the middle.
struct Fact(AtomicU8);

impl Fact {
    const UNKNOWN: u8 = 2;

    const fn unknown() -> Self {
        Self(AtomicU8::new(Self::UNKNOWN))
    }

    fn get(&self, read: impl FnOnce() -> bool) -> bool {
        if self.0.load(Relaxed) == Self::UNKNOWN {
            self.0.store(read().into(), Relaxed);
        }
        self.0.load(Relaxed) == 1
    }
}
