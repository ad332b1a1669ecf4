//! The heap on kernels with 16 KiB and 64 KiB pages.
//!
//! The real kernel does the work, and the interceptor holds each call to the other kernel's rules.

use super::workload::{REFUSALS, churn, tour};
use super::{UNHELPED, assert_nothing_is_lost, each_alone, on_a_thread};
use crate::policy::units::{HUGE_PAGE, KIB, MIB};
use crate::sys::call::{Errno, INTERCEPTOR};
use crate::sys::fault::PAGE_SIZES;
use crate::sys::fixture::skip;
use crate::sys::memory;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use libc::c_long;

static DISCARDS: AtomicUsize = AtomicUsize::new(0);

fn as_that_kernel(number: c_long, &[start, len, third, ..]: &[usize; 6]) -> Result<(), Errno> {
    let &(page, huge_page) = PAGE_SIZES.get().unwrap();
    let is_advice = |advice: i32| number == libc::SYS_madvise && third == advice as usize;
    let ranged =
        [libc::SYS_mmap, libc::SYS_munmap, libc::SYS_madvise, libc::SYS_mbind, libc::SYS_mprotect];
    // Only a direct mapping is moved, and the real kernel may have put it on one of its own smaller pages.
    let start = if number == libc::SYS_mremap { third } else { start };
    // That kernel refuses such a start. It rounds a length up, into somebody else's memory.
    if ranged.contains(&number) || number == libc::SYS_mremap {
        // Where the kernel chooses the place, what it rounds into is the mapping's own.
        let is_of_real_mapping = start == 0 || start > 1 << 46;
        assert!(
            is_of_real_mapping || (start | len) % page == 0,
            "call {number} on {start:#x}, {len:#x}"
        );
    }
    assert!(
        huge_page <= HUGE_PAGE || !is_advice(libc::MADV_HUGEPAGE),
        "a touch would cost {huge_page}"
    );
    DISCARDS.fetch_add((is_advice(libc::MADV_DONTNEED) && len < HUGE_PAGE).into(), Relaxed);
    Ok(())
}

#[test]
fn every_call_suits_a_kernel_with_larger_pages() {
    // Arm's two, and POWER's with a radix MMU.
    let kernels = [(16 * KIB, 32 * MIB), (64 * KIB, 512 * MIB), (64 * KIB, 2 * MIB)];
    each_alone(&kernels, |&sizes| {
        if sizes.0 < memory::page_size() {
            return skip(&format!("this kernel's pages are larger than {}", sizes.0));
        }
        PAGE_SIZES.set(sizes).unwrap();
        INTERCEPTOR.set(as_that_kernel).unwrap();
        on_a_thread(|| {
            tour(&UNHELPED);
            churn(1, 3000, &UNHELPED, |_| {});
        });
        assert_eq!(REFUSALS.load(Relaxed), 0);
        assert!(DISCARDS.load(Relaxed) > 10, "parts of huge_pages were given back");
        assert_nothing_is_lost();
    });
}
