//! Carrying the buffers of a back end's pool across `fork`.
//!
//! Such a pool's regions are hidden from children. So the thread that forks copies the buffers, and
//! the child moves the copies to where the regions were. The pools stay locked meanwhile, so that no
//! buffer can come from memory that was not copied. Regions of `mlock` are inherited like any memory.
//!
//! These handlers allocate. The allocator's own were installed earlier, by the time that a pool was
//! allocated, and so run after `before` and ahead of the other two.

use super::central::{Central, Locked};
use crate::pinned::backend::host::{self, Snapshot};
use crate::pinned::sync::{Mutex, MutexGuard, lock};
use std::cell::Cell;
use std::mem::{self, ManuallyDrop};
use std::ops::Range;
use std::sync::{Arc, Once, Weak};

static POOLS: Mutex<Vec<Weak<Central>>> = Mutex::new(Vec::new());

/// What a thread holds while it forks, in the order in which it lets go.
struct Forking {
    locks: Vec<Locked<'static>>,
    list: MutexGuard<'static, Vec<Weak<Central>>>,
    snapshots: Vec<Snapshot>,
    pools: Vec<Arc<Central>>,
}

thread_local! {
    /// Boxed, because a library that is loaded late has little room for its threads' variables.
    static FORKING: Cell<Option<ManuallyDrop<Box<Forking>>>> = const { Cell::new(None) };
}

pub fn watch(pool: &Arc<Central>) {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| host::on_fork(before, in_parent, in_child));
    let mut pools = lock(&POOLS);
    pools.retain(|pool| pool.strong_count() > 0);
    pools.push(Arc::downgrade(pool));
}

extern "C" fn before() {
    let list = lock(&POOLS);
    let pools: Vec<_> = list.iter().filter_map(Weak::upgrade).collect();
    let (mut locks, mut snapshots) = (Vec::new(), Vec::new());
    for pool in &pools {
        // SAFETY: `Forking` drops its locks before its pools.
        let pool: &'static Central = unsafe { &*Arc::as_ptr(pool) };
        let mut state = lock(&pool.state);
        state.raid(true);
        let dropped = pool.quarantine.take_all();
        let mut unused: Vec<_> = dropped.iter().map(|block| block.range()).collect();
        pool.quarantine.put_back(dropped);
        unused.extend(state.space.regions().flat_map(|(region, _)| state.space.runs(region)));
        unused.sort_unstable_by_key(|range| range.start);
        for (region, _) in state.space.regions() {
            let parts = without(region.clone(), &unused);
            if !parts.is_empty() {
                // SAFETY: the region is in the space, which is locked.
                snapshots.push(unsafe { Snapshot::take(region, &parts) });
            }
        }
        locks.push(state);
    }
    FORKING.set(Some(ManuallyDrop::new(Box::new(Forking { locks, list, snapshots, pools }))));
}

extern "C" fn in_parent() {
    drop(FORKING.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    let Some(mut forking) = FORKING.take().map(ManuallyDrop::into_inner) else {
        return;
    };
    // SAFETY: this is the child, and each region was hidden from it.
    forking.snapshots.drain(..).for_each(|snapshot| unsafe { snapshot.install() });
    // The regions are ordinary mappings now, which a grandchild inherits like any other.
    forking.list.clear();
    forking.locks.clear();
    // A pool's end would call its back end.
    mem::forget(mem::take(&mut forking.pools));
}

/// What is left of `region` without the sorted and disjoint ranges that are `unused`.
fn without(region: Range<usize>, unused: &[Range<usize>]) -> Vec<Range<usize>> {
    let [first, last] =
        [region.start, region.end].map(|at| unused.partition_point(|it| it.start < at));
    let starts = [region.start].into_iter().chain(unused[first..last].iter().map(|it| it.end));
    let ends = unused[first..last].iter().map(|it| it.start).chain([region.end]);
    starts.zip(ends).map(|(start, end)| start..end).filter(|part| !part.is_empty()).collect()
}
