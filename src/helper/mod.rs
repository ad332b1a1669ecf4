//! The helper: a background thread for each arena, once the heap is large.
//!
//! A helper keeps its arena's [stock] of prefaulted pages. The first one is also the *keeper*,
//! which [tends](tend) the whole heap by giving back what has been idle. On a dedicated CPU a
//! helper serves its arena's trays as well. Everything is correct without any of them: workers
//! then prefault for themselves, and tend the heap when they miss in their caches.

#![allow(unsafe_code)]

mod stock;
mod tend;

use crate::node::desk::appoint_keeper;
use crate::node::placement::Site;
use crate::node::settings::settings;
use crate::node::{Arena, fallback};
use crate::options::HelperMode;
use crate::report::Fallback;
use crate::sys::bell::Call;
use crate::sys::ids::CpuSet;
use crate::sys::topology::Topology;
use crate::sys::{clock, thread};
use core::ffi::c_void;
use core::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use core::time::Duration;
use stock::Stockist;
use tend::Keeper;

/// How long a dedicated helper polls for the next errand before it sleeps. Waking it would cost a
/// worker more than the errand saves.
const POLLING: Duration = Duration::from_millis(1);

/// A failure to start a thread may pass, but a sandbox that forbids it must not be asked for ever.
const FAILURES_MAX: u32 = 8;

static HAS_KEEPER: AtomicBool = AtomicBool::new(false);
static FAILURES: AtomicU32 = AtomicU32::new(0);

/// Does what falls to a worker that has just missed in its cache and holds no lock.
///
/// Starting a thread takes locks of the C library, which frees small blocks while it holds them.
/// So a small `free` passes false for `may_spawn`.
#[inline]
pub fn attend(may_spawn: bool) {
    if may_spawn && Arena::helper_is_wanted() {
        start_wanted();
    }
    if !HAS_KEEPER.load(Relaxed) {
        tend::if_due();
    }
}

#[cold]
fn start_wanted() {
    for arena in Arena::take_helper_wishes() {
        // Starting a thread may allocate and come back here, so the flag is set first.
        if !arena.desk.helper_is_decided.swap(true, Relaxed)
            && settings().options.helper != HelperMode::Off
        {
            let started = thread::spawn(main, arena);
            fallback::note(Fallback::NoHelper, !started);
            arena
                .desk
                .helper_is_decided
                .store(started || FAILURES.fetch_add(1, Relaxed) >= FAILURES_MAX, Relaxed);
        }
    }
}

/// Forgets the helpers, which a forked child does not have. It starts its own when it grows or
/// frees a large block, and so has one thread if it merely goes on to `exec`.
pub fn forget_after_fork() {
    HAS_KEEPER.store(false, Relaxed);
    for arena in Arena::all() {
        arena.desk.helper_is_decided.store(false, Relaxed);
        arena.desk.takes_errands.store(false, Relaxed);
    }
    Arena::take_helper_wishes().for_each(drop);
}

extern "C" fn main(arena: *mut c_void) -> *mut c_void {
    // SAFETY: `start_wanted` passed a `&'static Arena`.
    let arena: &'static Arena = unsafe { &*arena.cast() };
    let dedicated = move_to_cpus(arena);
    thread::become_background(c"numaheap");
    arena.desk.takes_errands.store(dedicated, Relaxed);
    let keeper = (!HAS_KEEPER.swap(true, Relaxed)).then(|| {
        appoint_keeper(arena);
        Keeper::default()
    });
    // With one CPU to share, prefaulting ahead would save the workers nothing.
    serve(
        arena,
        (dedicated || settings().cpus.len() != 1).then(Stockist::default),
        keeper,
        dedicated,
    )
}

/// Moves this thread to its CPUs, those of the arena's node if it can. Says whether they are
/// dedicated. The thread that started it may have been confined to one CPU, and a busy one.
fn move_to_cpus(arena: &Arena) -> bool {
    let move_to = |cpus: &CpuSet| {
        let Site::On(node) = arena.site else {
            return thread::set_affinity(cpus).is_ok();
        };
        thread::set_affinity(&cpus.intersection(&Topology::SYSTEM.cpus(node)))
            .or_else(|_| thread::set_affinity(cpus))
            .is_ok()
    };
    let dedicated =
        matches!(&settings().options.helper, HelperMode::Dedicated(cpus) if move_to(cpus));
    if !dedicated {
        move_to(&settings().cpus);
    }
    dedicated
}

fn serve(
    arena: &'static Arena,
    mut stockist: Option<Stockist>,
    mut keeper: Option<Keeper>,
    dedicated: bool,
) -> ! {
    let mut last_errand = Duration::ZERO;
    loop {
        let stocked = stockist.as_mut().is_some_and(|stockist| stockist.restock(arena));
        let timeout = keeper.as_mut().and_then(Keeper::work);
        if dedicated && arena.run_errands() {
            last_errand = clock::precise();
        }
        if stocked || (dedicated && clock::precise() < last_errand + POLLING) {
            continue;
        }
        let is_resting = keeper.is_some() && timeout.is_none();
        let calls = [
            (Call::Errand, dedicated),
            (Call::Stock, stockist.is_some()),
            (Call::Freed, is_resting),
        ];
        let calls = calls.into_iter().filter_map(|(call, heard)| heard.then_some(call));
        arena.desk.bell.sleep(calls, timeout, || {
            (dedicated && arena.has_errands())
                || (stockist.is_some() && arena.desk.demand.load(Relaxed) > 0)
                || (is_resting && !tend::is_finished())
        });
        if let Some(wait) = stockist.as_ref().and_then(|_| stock::head_start(arena)) {
            let has_errands = || dedicated && arena.has_errands();
            arena.desk.bell.sleep(dedicated.then_some(Call::Errand), Some(wait), has_errands);
        }
    }
}
