//! The lock, lists that are read without one, and peaks.

use crate::process::peak::Peak;
use crate::process::permanent::{self, Link};
use crate::sync::{self, AtomicUsize, Ordering::Relaxed};
use crate::sys::lock::{Hold, Lock};
use crate::world::{BLOCKS, model, write_to, zeroed};
use loom::thread::spawn;

fn count_under(lock: &Lock<usize>) {
    let mut count = lock.lock();
    write_to(BLOCKS[0]);
    assert!(lock.is_held_by(sync::this_thread()));
    *count += 1;
}

#[test]
fn the_lock_admits_one_thread_at_a_time_and_wakes_every_waiter() {
    model(2, || {
        let lock = zeroed::<Lock<usize>>();
        let others = [(); 2].map(|()| spawn(|| count_under(lock)));
        count_under(lock);
        others.into_iter().for_each(|other| other.join().unwrap());
        assert_eq!(*lock.lock(), 3);
    });
}

#[test]
fn only_the_forking_thread_passes_through_the_lock_that_it_holds() {
    model(3, || {
        let lock = zeroed::<Lock<usize>>();
        let other = spawn(|| count_under(lock));
        lock.hold();
        sync::set_forking(true);
        count_under(lock);
        count_under(lock);
        sync::set_forking(false);
        // SAFETY: this thread holds it, and has no guard.
        unsafe { lock.open() };
        other.join().unwrap();
        assert_eq!(*lock.lock(), 3);
    });
}

#[test]
fn a_reader_of_a_list_sees_whole_members_and_misses_no_older_one() {
    struct Member {
        value: AtomicUsize,
        next: Link<Member>,
    }

    model(3, || {
        let (list, writing) = (zeroed::<Link<Member>>(), zeroed::<Lock<usize>>());
        let add = move || {
            let mut count = writing.lock();
            // SAFETY: a member is made of atomics.
            let member = unsafe { permanent::zeroed::<Member>() }.unwrap();
            *count += 1;
            member.value.store(*count, Relaxed);
            list.prepend(member, |member| &member.next);
        };
        let read = || -> Vec<_> {
            list.chain(|member| &member.next).map(|member| member.value.load(Relaxed)).collect()
        };
        // On this thread the read would come first, and loom would never try it later.
        let (writer, reader) = (spawn(add), spawn(read));
        add();
        assert!([2, 1].ends_with(&reader.join().unwrap()));
        writer.join().unwrap();
        assert_eq!(read(), [2, 1]);
    });
}

#[test]
fn a_peak_that_is_reset_misses_no_rise() {
    model(3, || {
        let (level, peak) = (zeroed::<AtomicUsize>(), zeroed::<Peak>());
        let riser = spawn(|| peak.note(level.fetch_add(5, Relaxed) + 5));
        let resetter = spawn(|| peak.reset(|| level.load(Relaxed)));
        riser.join().unwrap();
        resetter.join().unwrap();
        assert_eq!(peak.get(), 5);
    });
}
