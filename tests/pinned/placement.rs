//! Which node a region lands on, by the kernel's account. It tells most on several nodes.

use crate::support::*;
use numaheap::pinned::{Backend, Error, PinnedPool, PoolBuilder};
use std::ptr::{self, NonNull};
use std::thread;

/// A back end whose device hangs from a given node.
struct Near(u32);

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

/// The nodes of the first and the last page of a buffer, if the kernel tells.
fn nodes_of_buffer(builder: PoolBuilder) -> Option<[u32; 2]> {
    let buffer = builder.build().unwrap().alloc(2 * MIB + 1).unwrap();
    let pages = [buffer.as_ptr(), &raw const buffer[2 * MIB]];
    let (targets, mut nodes) = (ptr::null::<i32>(), [u32::MAX; 2]);
    // SAFETY: with no target nodes, the kernel reads two addresses and writes two statuses.
    let result =
        unsafe { libc::syscall(libc::SYS_move_pages, 0, 2, &pages, targets, &mut nodes, 0) };
    (result == 0).then_some(nodes)
}

/// Makes this thread prefer a node, as `numactl --preferred` does, or prefer none.
fn prefer(node: Option<u32>) {
    let (mode, mask) = node.map_or((0, 0_u64), |node| (1, 1 << node));
    // SAFETY: the kernel reads 64 bits of the mask.
    let result = unsafe { libc::syscall(libc::SYS_set_mempolicy, mode, &mask, 65) };
    assert_eq!(result, 0);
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
