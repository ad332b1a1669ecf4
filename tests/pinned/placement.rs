//! Which node a region lands on, by the kernel's account. It tells most on several nodes.

use crate::support::*;
use numaheap::pinned::{Backend, Error, PinnedPool, PoolBuilder};
use std::ptr::{self, NonNull};
use std::thread;

/// A back end whose device hangs from a given node.
pub struct Near(pub u32);

// SAFETY: it does nothing.
unsafe impl Backend for Near {
    unsafe fn pin(&self, _: NonNull<[u8]>) -> Result<(), Error> {
        Ok(())
    }

    unsafe fn unpin(&self, _: NonNull<[u8]>) -> Result<(), Error> {
        Ok(())
    }

    fn node(&self) -> Option<u32> {
        Some(self.0)
    }
}

/// The node of each page, if the kernel tells.
pub fn nodes_of_pages(pages: &[*const u8]) -> Option<Vec<u32>> {
    let (count, mut nodes) = (pages.len(), vec![u32::MAX; pages.len()]);
    let (pages, targets, statuses) = (pages.as_ptr(), ptr::null::<i32>(), nodes.as_mut_ptr());
    // SAFETY: with no target nodes, the kernel reads so many addresses and writes their statuses.
    let result =
        unsafe { libc::syscall(libc::SYS_move_pages, 0, count, pages, targets, statuses, 0) };
    (result == 0).then_some(nodes)
}

/// The nodes of the first and the last page of a buffer.
fn nodes_of_buffer(builder: PoolBuilder) -> Option<[u32; 2]> {
    let buffer = builder.build().unwrap().alloc(2 * MIB + 1).unwrap();
    nodes_of_pages(&[buffer.as_ptr(), &raw const buffer[2 * MIB]])?.try_into().ok()
}

/// Sets this thread's policy, as `numactl` does.
pub fn set_policy(mode: i32, mask: u64) {
    // SAFETY: the kernel reads 64 bits of the mask.
    assert_eq!(unsafe { libc::syscall(libc::SYS_set_mempolicy, mode, &mask, 65) }, 0);
}

fn prefer(node: Option<u32>) {
    let (mode, mask) =
        node.map_or((libc::MPOL_DEFAULT, 0), |node| (libc::MPOL_PREFERRED, 1 << node));
    set_policy(mode, mask);
}

/// Ties this thread to its CPU, does what `numactl --localalloc` does, and returns the node.
fn stay_local() -> u32 {
    let (mut cpu, mut node) = (0_u32, 0_u32);
    // SAFETY: the kernel writes the two integers and reads the set, for which zeroes are valid.
    unsafe {
        assert_eq!(libc::syscall(libc::SYS_getcpu, &mut cpu, &mut node, 0_usize), 0);
        let mut cpus = std::mem::zeroed();
        libc::CPU_SET(cpu as usize, &mut cpus);
        assert_eq!(libc::sched_setaffinity(0, size_of_val(&cpus), &cpus), 0);
        assert_eq!(libc::syscall(libc::SYS_set_mempolicy, 4_usize, 0_usize, 0_usize), 0);
    }
    node
}

#[test]
fn the_builders_node_comes_before_numactl_and_that_before_the_device() {
    let Some(_turn) = may_lock(3 * MIB) else {
        return;
    };
    let builder = PinnedPool::builder;
    if nodes_of_buffer(builder()).is_none() {
        return skipped("the kernel refuses move_pages");
    }
    let nodes = Vec::from_iter((0..64).filter(|&node| builder().node(node).build().is_ok()));
    assert!(!nodes.is_empty());
    if nodes.len() == 1 {
        skipped("telling the choices apart needs two nodes");
    }
    let check = move || {
        for (&node, &other) in nodes.iter().zip(nodes.iter().cycle().skip(1)) {
            prefer(None);
            assert_eq!(nodes_of_buffer(builder().backend(Near(node))), Some([node; 2]));
            prefer(Some(other));
            assert_eq!(nodes_of_buffer(builder().backend(Near(node))), Some([other; 2]));
            assert_eq!(nodes_of_buffer(builder().node(node)), Some([node; 2]));
            assert_eq!(nodes_of_buffer(builder().node(node).backend(Near(other))), Some([node; 2]));
        }
        let here = stay_local();
        for &node in nodes.iter().filter(|_| nodes.contains(&here)) {
            assert_eq!(nodes_of_buffer(builder().backend(Near(node))), Some([here; 2]));
        }
    };
    thread::spawn(check).join().unwrap();
}
