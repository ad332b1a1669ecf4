//! Each misuse, at each size and through each handle.

use crate::{Handle, MIB, layout, own_case, run_child};
use std::alloc::Layout;
use std::os::unix::process::ExitStatusExt;

/// A tiny block, one that fills its class, a larger small one, a chunk and a huge one.
const SIZES: [usize; 5] = [13, 64, 40_000, 8 * MIB, 100 * MIB];

/// Gives `misuse` a new block in a child. That must abort with one line, which holds `what` and the
/// address that was passed to [`blame`].
fn aborts(what: &str, misuse: unsafe fn(Handle, *mut u8, Layout)) {
    let cases = Handle::ALL.iter().flat_map(|&handle| SIZES.map(|size| (handle, size)));
    for (case, (handle, size)) in cases.enumerate() {
        if let Some(own) = own_case() {
            if own == case {
                unsafe { misuse(handle, handle.allocate(layout(size)), layout(size)) };
                // Without the checks at exit, which would hide a check that is missing.
                unsafe { libc::_exit(0) };
            }
            continue;
        }
        let output = run_child(case, &[]);
        let (out, line) =
            (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
        let context = format!("{size} bytes through {handle:?}: {line}");
        assert_eq!(output.status.signal(), Some(libc::SIGABRT), "{context}");
        assert_eq!(line.lines().count(), 1, "{context}");
        assert!(line.starts_with(&format!("numaheap: {what}")), "{context}");
        let address = out.split_once("blame ").unwrap().1.lines().next().unwrap();
        assert!(line.contains(address), "{address} is not named for {context}");
    }
}

fn blame(address: *mut u8) -> *mut u8 {
    println!("blame {address:p}");
    address
}

#[test]
fn a_double_free() {
    aborts("double free: free", |handle, block, layout| unsafe {
        let other = handle.allocate(crate::layout(24));
        handle.free(blame(block), layout);
        handle.free(other, crate::layout(24));
        handle.free(block, layout);
    });
}

#[test]
fn a_double_free_on_another_thread() {
    aborts("double free", |handle, block, layout| unsafe {
        let address = blame(block).expose_provenance();
        std::thread::spawn(move || handle.free(address as *mut u8, layout)).join().unwrap();
        handle.free(block, layout);
    });
}

#[test]
fn a_double_free_after_the_memory_has_gone_back() {
    aborts("double free", |handle, block, layout| unsafe {
        handle.free(blame(block), layout);
        numaheap::trim();
        handle.free(block, layout);
    });
}

#[test]
fn a_realloc_of_a_freed_block() {
    aborts("double free: realloc", |handle, block, layout| unsafe {
        handle.free(blame(block), layout);
        handle.resize(block, layout, 2 * layout.size());
    });
}

#[test]
fn a_pointer_from_the_c_library() {
    aborts("foreign pointer", |handle, _, layout| unsafe {
        handle.free(blame(libc::malloc(layout.size()).cast()), layout);
    });
}

#[test]
fn a_pointer_to_the_stack() {
    aborts("foreign pointer", |handle, _, layout| unsafe {
        handle.resize(blame([0_u64; 2].as_mut_ptr().cast()), layout, 8);
    });
}

#[test]
fn a_pointer_to_nothing_is_not_followed() {
    aborts("foreign pointer", |handle, _, layout| unsafe {
        handle.free(blame(std::ptr::without_provenance_mut(usize::MAX - 7)), layout);
    });
}

#[test]
fn an_interior_pointer() {
    aborts("interior pointer", |handle, block, layout| unsafe {
        handle.free(blame(block.add(layout.size() / 2)), layout);
    });
}

#[test]
fn a_size_that_is_one_short() {
    aborts("wrong layout", |handle, block, old| unsafe {
        handle.free(blame(block), layout(old.size() - 1));
    });
}

#[test]
fn a_wrong_alignment_in_realloc() {
    aborts("wrong layout", |handle, block, old| unsafe {
        handle.resize(blame(block), Layout::array::<u8>(old.size()).unwrap(), 5);
    });
}

#[test]
fn a_write_just_past_the_end() {
    aborts("buffer overflow", |handle, block, layout| unsafe {
        blame(block.add(layout.size())).write_volatile(0);
        handle.free(block, layout);
    });
}

#[test]
fn a_write_past_the_end_before_realloc() {
    aborts("buffer overflow", |handle, block, layout| unsafe {
        blame(block.add(layout.size() + 15)).write_volatile(1);
        handle.resize(block, layout, layout.size() + 1);
    });
}

#[test]
fn a_write_past_the_end_after_shrinking() {
    aborts("buffer overflow", |handle, block, old| unsafe {
        let size = old.size() - 1;
        let block = handle.resize(block, old, size);
        blame(block.add(size)).write_volatile(1);
        handle.free(block, layout(size));
    });
}

#[test]
fn a_write_past_a_block_that_is_never_freed() {
    aborts("buffer overflow", |_, block, layout| unsafe {
        blame(block.add(layout.size())).write_volatile(1);
        std::process::exit(0);
    });
}

#[test]
fn a_write_after_free_is_found_by_the_next_allocation() {
    aborts("write after free", |handle, block, layout| unsafe {
        let target = blame(block.add(layout.size() / 2));
        handle.free(block, layout);
        target.write_volatile(1);
        handle.allocate(layout);
    });
}

#[test]
fn a_later_write_is_found_before_the_block_is_reused() {
    aborts("write after free", |handle, block, layout| unsafe {
        let others: Vec<_> = (0..(64 * MIB / layout.size()).clamp(1, 2000))
            .map(|_| handle.allocate(layout))
            .collect();
        let target = blame(block.add(layout.size() - 1));
        handle.free(block, layout);
        target.write_volatile(0);
        others.iter().for_each(|&other| handle.free(other, layout));
    });
}

#[test]
fn a_write_after_free_is_found_at_exit() {
    aborts("write after free", |handle, block, layout| unsafe {
        handle.free(blame(block), layout);
        block.write_volatile(0);
        libc::exit(0);
    });
}

#[test]
fn a_write_through_a_pointer_from_before_realloc() {
    aborts("write after free", |handle, block, layout| unsafe {
        let moved = handle.resize(blame(block), layout, 1000);
        assert_ne!(moved, block);
        block.write_volatile(1);
        numaheap::trim();
    });
}
