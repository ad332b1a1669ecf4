//! What is decided once for the process: the options, and what follows from them and the machine.

use super::placement::Plan;
use crate::options::{Config, Options};
use crate::policy::decay::Decay;
use crate::sys::call::Errno;
use crate::sys::memory::{self, Extent};
use crate::sys::{headroom, thread};
use core::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};
use std::sync::OnceLock;

pub struct Settings {
    pub options: Options,
    /// The limit in the `Config` that decided, whatever the variable says.
    pub stated_limit: Option<usize>,
    pub plan: Plan,
    pub decay: DecayInForce,
    /// How many CPUs the main thread had when the heap was first used.
    pub cpus: usize,
    pub page_size: usize,
}

/// The `decay` option, unless a C program has since asked to keep its free memory.
pub struct DecayInForce {
    option: Decay,
    never: Decay,
}

static KEEPS_FREE_MEMORY: AtomicBool = AtomicBool::new(false);

/// Suspends decay, or resumes it.
#[cfg(feature = "internal-capi")]
pub fn keep_free_memory(keeps: bool) {
    KEEPS_FREE_MEMORY.store(keeps, Relaxed);
}

impl core::ops::Deref for DecayInForce {
    type Target = Decay;

    fn deref(&self) -> &Decay {
        if KEEPS_FREE_MEMORY.load(Relaxed) { &self.never } else { &self.option }
    }
}

static SETTINGS: OnceLock<Settings> = OnceLock::new();

/// Decides the settings, unless that has been done.
pub fn decide(config: &Config) -> &'static Settings {
    SETTINGS.get_or_init(|| {
        let options = Options::resolve(config);
        Settings {
            stated_limit: config.stated_limit(),
            plan: Plan::new(&options.placement),
            decay: DecayInForce {
                option: Decay::new(options.decay),
                never: Decay::new(core::time::Duration::MAX),
            },
            cpus: thread::affinity().map_or(0, |cpus| cpus.len()),
            page_size: memory::page_size(),
            options,
        }
    })
}

#[inline]
pub fn settings() -> &'static Settings {
    decide(const { &Config::new() })
}

/// The options in force. Before the heap is set up they are those of the variables, and this leaves
/// the choice to the first allocation.
#[cfg(feature = "pinned")]
pub fn options() -> Options {
    SETTINGS
        .get()
        .map_or_else(|| Options::resolve_telling(&Config::new(), &mut |_| {}), |it| it.options)
}

/// Whether mappings cost something even while they are untouched.
pub fn addresses_are_scarce() -> bool {
    static STRICT: Fact = Fact::unknown();
    mappings_are_locked()
        || memory::address_space_limit().is_some()
        || STRICT.get(headroom::overcommit_is_strict)
}

static MAPPINGS_ARE_LOCKED: AtomicBool = AtomicBool::new(false);

/// Whether `mlockall` was in force for the latest mapping.
pub fn mappings_are_locked() -> bool {
    MAPPINGS_ARE_LOCKED.load(Relaxed)
}

/// Whether `mlockall` is in force now.
pub fn probe_locking() -> bool {
    if let Ok(page) = memory::reserve(memory::page_size()) {
        // SAFETY: the mapping is new, and nobody else knows of it.
        unsafe {
            note_fresh_mapping(page);
            _ = memory::unmap(page);
        }
    }
    mappings_are_locked()
}

/// No call reports `mlockall`, but it keeps a new mapping from being discarded.
///
/// # Safety
/// The caller has just mapped `extent`, and has not used it.
pub unsafe fn note_fresh_mapping(extent: Extent) {
    // SAFETY: as the caller promises.
    let is_locked = unsafe { memory::discard(extent) } == Err(Errno(libc::EINVAL));
    MAPPINGS_ARE_LOCKED.store(is_locked, Relaxed);
}

/// Something read from the system at first need, which a small program never has. Threads that
/// race both read it, so that none waits for another, and `fork` finds no one in the middle.
pub(super) struct Fact(AtomicU8);

impl Fact {
    const UNKNOWN: u8 = 2;

    pub(super) const fn unknown() -> Self {
        Self(AtomicU8::new(Self::UNKNOWN))
    }

    pub(super) fn get(&self, read: impl FnOnce() -> bool) -> bool {
        if self.0.load(Relaxed) == Self::UNKNOWN {
            self.0.store(read().into(), Relaxed);
        }
        self.0.load(Relaxed) == 1
    }
}
