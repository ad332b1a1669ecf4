//! A kernel that has no huge pages to give, and a collapse at the worst moment.

use super::clock::filled;
use super::{UNHELPED, alone};
use crate::heap;
use crate::pages::region::Region;
use crate::pages::{contents, survey};
use crate::policy::units::MIB;
use crate::process::huge_pages;
use crate::process::settings::settings;
use crate::report::Fallback;
use crate::sys::call::{Errno, INTERCEPTOR};
use crate::sys::fault::CLOCK;
use crate::sys::fixture::skip;
use crate::sys::memory::Extent;
use crate::sys::pagemap::Pagemap;
use core::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;

#[test]
fn the_heap_stops_asking_while_there_are_none_and_asks_again_later() {
    static IS_FRAGMENTED: AtomicBool = AtomicBool::new(true);
    static ASKED: AtomicUsize = AtomicUsize::new(0);
    alone(|| {
        // Without the advice, a system at `madvise` gives small pages.
        let interceptor = |number, &[_, len, advice, ..]: &[usize; 6]| {
            if number == libc::SYS_madvise
                && advice == libc::MADV_HUGEPAGE as usize
                && IS_FRAGMENTED.load(Relaxed)
            {
                ASKED.fetch_add(len, Relaxed);
                return Err(Errno(libc::EINVAL));
            }
            Ok(())
        };
        INTERCEPTOR.set(interceptor).unwrap();
        CLOCK.store(1_000_000, Relaxed);
        filled(8 * MIB, &UNHELPED);
        let setting = std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled");
        if !huge_pages::are_allowed() || !setting.is_ok_and(|it| it.contains("[madvise]")) {
            return skip("transparent huge pages are not at `madvise`");
        }
        let is_doing_without = || heap::stats().fallbacks().contains(&Fallback::NoHugePages);
        (0..32).for_each(|_| _ = filled(8 * MIB, &UNHELPED));
        assert!((8 * MIB..=16 * MIB).contains(&ASKED.load(Relaxed)) && is_doing_without());

        IS_FRAGMENTED.store(false, Relaxed);
        CLOCK.fetch_add(60_000, Relaxed);
        filled(8 * MIB, &UNHELPED);
        assert!(!is_doing_without());
    });
}

#[test]
fn a_collapse_does_not_fill_in_what_is_being_discarded() {
    static STEP: AtomicUsize = AtomicUsize::new(0);
    const ARMED: usize = 1;
    const DISCARDING: usize = 2;
    const COLLAPSING: usize = 3;
    const DISCARDED: usize = 4;
    fn wait_for(step: usize) {
        while STEP.load(Relaxed) < step {
            thread::yield_now();
        }
    }
    alone(|| {
        // The survey finds the huge page full just before the discard, and collapses it just after.
        let interceptor = |number, &[_, _, advice, ..]: &[usize; 6]| {
            let step = match (STEP.load(Relaxed), number, advice as i32) {
                (ARMED, libc::SYS_madvise, libc::MADV_DONTNEED) => DISCARDING,
                (DISCARDING, libc::SYS_madvise, libc::MADV_COLLAPSE) => COLLAPSING,
                (COLLAPSING, libc::SYS_futex, _) => DISCARDED,
                _ => return Ok(()),
            };
            STEP.store(step, Relaxed);
            wait_for(DISCARDED.min(step + 1));
            Ok(())
        };
        INTERCEPTOR.set(interceptor).unwrap();
        let half = Extent::new(filled(8 * MIB, &UNHELPED), MIB);
        let Some(pagemap) = Pagemap::open().filter(|_| huge_pages::are_allowed()) else {
            return skip("there are no huge pages, or there is no page map");
        };
        let has_collapsed = thread::scope(|scope| {
            let surveyor = scope.spawn(|| {
                wait_for(DISCARDING);
                survey::collapse_next(&Pagemap::open().unwrap(), |_, _| true);
                STEP.fetch_max(COLLAPSING, Relaxed) > DISCARDING
            });
            STEP.store(ARMED, Relaxed);
            // SAFETY: the block is in a region, and is not used again.
            assert_eq!(unsafe { contents::hollow(Region::of(half.start), half) }, Some(half));
            STEP.store(DISCARDED, Relaxed);
            surveyor.join().unwrap()
        });
        if !has_collapsed && settings().plan.has_several_nodes() {
            return skip("the block lies on several nodes, and so is not collapsed");
        }
        assert!(has_collapsed);
        assert_eq!(pagemap.written(half), 0);
    });
}
