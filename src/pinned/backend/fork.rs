//! What `fork` does to pinned memory.
//!
//! Regions are `MADV_DONTFORK`: were their pages shared with a child, the parent's next write
//! would move to a copy that the device does not know. That leaves holes in the child, where safe
//! code may still hold slices, so a fork handler fills each hole with zeroed memory.

use crate::pinned::sync::{Mutex, MutexGuard, lock};
use crate::sys::call::Errno;
use crate::sys::memory::Extent;
use crate::sys::{pin, thread};
use std::cell::Cell;
use std::collections::LinkedList;
use std::mem::ManuallyDrop;
use std::sync::Once;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

/// The number of forks between the first process to make a pool and this one.
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// Every hidden extent. Nothing is allocated or freed under this lock, so it does not matter
/// whether the global allocator's fork handlers run before ours or after.
static HIDDEN: Mutex<LinkedList<Extent>> = Mutex::new(LinkedList::new());

type Held = ManuallyDrop<MutexGuard<'static, LinkedList<Extent>>>;

thread_local! {
    /// The lock on [`HIDDEN`], while this thread forks.
    static HELD: Cell<Option<Held>> = const { Cell::new(None) };
}

/// A number that differs in every descendant, once [`watch`] has run.
#[inline]
pub fn generation() -> u32 {
    GENERATION.load(Relaxed)
}

/// Installs the fork handlers, the first time.
pub fn watch() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| thread::on_fork(before, in_parent, in_child));
}

extern "C" fn before() {
    HELD.set(Some(ManuallyDrop::new(lock(&HIDDEN))));
}

extern "C" fn in_parent() {
    drop(HELD.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Relaxed);
    let Some(mut hidden) = HELD.take().map(ManuallyDrop::into_inner) else {
        return;
    };
    for &extent in hidden.iter() {
        // SAFETY: the extent is a hole, or a region that was never handed out. If strict
        // overcommit refuses, the child can still `exec`, and nothing else can be done.
        let _ = unsafe { pin::refill(extent) };
    }
    // These are ordinary mappings now, which a grandchild inherits like any other.
    std::mem::forget(std::mem::take(&mut *hidden));
}

/// Keeps an extent out of children. It must be dropped before the extent is unmapped.
pub struct Hidden(Extent);

impl Hidden {
    /// # Safety
    /// `extent` is the caller's and stays mapped while the result lives.
    pub unsafe fn new(extent: Extent) -> Result<Self, Errno> {
        watch();
        let mut entry = LinkedList::from([extent]);
        lock(&HIDDEN).append(&mut entry);
        let hidden = Self(extent);
        // SAFETY: `in_child` refills the extent before `fork` returns.
        unsafe { pin::hide_from_children(extent) }.map(|()| hidden)
    }
}

impl Drop for Hidden {
    fn drop(&mut self) {
        let mut hidden = lock(&HIDDEN);
        if let Some(index) = hidden.iter().position(|&extent| extent == self.0) {
            let mut entry = hidden.split_off(index);
            hidden.append(&mut entry.split_off(1));
            drop(hidden);
        }
    }
}
