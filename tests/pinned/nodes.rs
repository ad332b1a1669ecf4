//! The pool on nodes that are full, closed to it, or without CPUs, judged by `move_pages`.
//!
//! These tests change the machine, so they run only in a guest, as root and one at a time. They are
//! written for the shape `tiered`: nodes 0 and 1 have a CPU, node 2 is nearer to both, and each has
//! 512 MiB. Those of the page cache suit any shape with two nodes.

use crate::placement::{Near, nodes_of_pages, set_policy};
use crate::sandbox::filter_this_thread;
use crate::support::*;
use libc::{SYS_get_mempolicy, SYS_mbind, SYS_move_pages, SYS_set_mempolicy, c_long};
use numaheap::pinned::ErrorKind::{Exhausted, InvalidInput, OutOfMemory};
use numaheap::pinned::{Error, PinnedPool, PoolBuilder};
use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;
use std::{fs, thread};

const SYS_SET_MEMPOLICY_HOME_NODE: c_long = 450;

// What Docker's default profile refuses, without `SYS_NICE` and with it.
const DOCKER: &[c_long] =
    &[SYS_move_pages, SYS_get_mempolicy, SYS_set_mempolicy, SYS_mbind, SYS_SET_MEMPOLICY_HOME_NODE];
const WITH_SYS_NICE: &[c_long] = &[SYS_move_pages];
const NO_FILTER: &[c_long] = &[];

/// More than one node has, and less than two.
const TOO_MUCH: usize = 520 * MIB;

fn in_guest() -> bool {
    let is_guest = ["/command", "/bin/fill-cache"].iter().all(|path| Path::new(path).exists());
    if !is_guest {
        skipped("it changes the machine, so it runs only in .ci/guest");
    }
    is_guest
}

fn fill_cache(node: &str) {
    assert!(Command::new("fill-cache").arg(node).status().unwrap().success());
}

fn builder() -> PoolBuilder {
    PinnedPool::builder().max_size(4 << 30)
}

/// Runs `work` on a new thread on node 0, to which the `refused` calls are closed.
fn under<R: Send>(refused: &[c_long], work: impl FnOnce() -> R + Send) -> R {
    let filtered = || {
        let cpus = || fs::read_to_string("/proc/thread-self/status").unwrap();
        // SAFETY: the kernel reads one word of CPUs.
        assert_eq!(unsafe { libc::syscall(libc::SYS_sched_setaffinity, 0, 8, &1_u64) }, 0);
        if !refused.is_empty() {
            filter_this_thread(refused, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32);
        }
        let result = work();
        assert!(cpus().contains("Cpus_allowed_list:\t0\n"), "the thread's affinity has changed");
        result
    };
    thread::scope(|scope| scope.spawn(filtered).join().unwrap())
}

/// The percentage of a new buffer's pages on each node.
fn grow(pool: &PinnedPool, refused: &[c_long], len: usize) -> Result<BTreeMap<u32, usize>, Error> {
    let buffer = under(refused, || pool.alloc(len))?;
    let pages = Vec::from_iter(buffer.chunks(page_size()).map(<[u8]>::as_ptr));
    let mut counts = BTreeMap::new();
    for node in nodes_of_pages(&pages).unwrap() {
        *counts.entry(node).or_default() += 100;
    }
    counts.values_mut().for_each(|count| *count /= pages.len());
    drop(buffer);
    pool.trim();
    Ok(counts)
}

fn pin(
    builder: PoolBuilder,
    refused: &[c_long],
    len: usize,
) -> Result<BTreeMap<u32, usize>, Error> {
    grow(&under(refused, || builder.build())?, refused, len)
}

#[track_caller]
fn assert_on(nodes: &[u32], shares: Result<BTreeMap<u32, usize>, Error>) {
    let shares = shares.unwrap();
    assert!(shares.keys().eq(nodes), "{shares:?}");
}

#[test]
fn page_cache_gives_way() {
    if !in_guest() {
        return;
    }
    for (builder, refused) in
        [(builder().node(0), NO_FILTER), (builder().backend(Near(0)), WITH_SYS_NICE)]
    {
        fill_cache("0");
        let shares = pin(builder, refused, 100 * MIB).unwrap();
        assert!(shares.get(&0) >= Some(&95), "{shares:?}");
    }
    // Without `mbind` it can't be made to.
    fill_cache("0");
    assert_fails(pin(builder().node(0), DOCKER, 100 * MIB), OutOfMemory, &["node 0", "SYS_NICE"]);
    pin(builder(), DOCKER, 100 * MIB).unwrap();
    fill_cache("none");
}

#[test]
fn without_mbind_a_region_is_touched_from_its_node() {
    if in_guest() {
        assert_on(&[1], pin(builder().node(1), DOCKER, 4 * MIB));
        assert_on(&[1], pin(builder().backend(Near(1)), DOCKER, 4 * MIB));
        assert_fails(pin(builder().node(2), DOCKER, 4 * MIB), OutOfMemory, &["node 2", "SYS_NICE"]);
    }
}

#[test]
fn a_node_without_cpus_is_used_only_when_named() {
    if in_guest() {
        assert_on(&[0, 1], pin(builder(), NO_FILTER, TOO_MUCH));
        assert_fails(pin(builder(), NO_FILTER, 2 * TOO_MUCH), OutOfMemory, &["on node 0-1"]);
        assert_fails(pin(builder().node(0), NO_FILTER, TOO_MUCH), OutOfMemory, &["on node 0,"]);
        assert_on(&[2], pin(builder().node(2), NO_FILTER, 4 * MIB));
    }
}

#[test]
fn an_inherited_policy_holds() {
    if !in_guest() {
        return;
    }
    let check = |refused| {
        set_policy(libc::MPOL_BIND, 0b010);
        assert_on(&[1], pin(builder().backend(Near(0)), refused, 4 * MIB));
        assert_fails(pin(builder(), refused, TOO_MUCH), OutOfMemory, &["on node 1,"]);
        assert_fails(pin(builder().node(0), refused, MIB), InvalidInput, &["one of [1]"]);
        set_policy(libc::MPOL_INTERLEAVE, 0b011);
        assert_on(&[0, 1], pin(builder(), refused, 8 * MIB));
        set_policy(libc::MPOL_PREFERRED, 0b100);
        assert_on(&[2], pin(builder(), refused, 4 * MIB));
    };
    for refused in [NO_FILTER, DOCKER] {
        thread::spawn(move || check(refused)).join().unwrap();
    }
}

#[test]
fn a_cpuset_holds_as_it_changes() {
    if !in_guest() {
        return;
    }
    let write = |file: &str, text| fs::write(format!("/sys/fs/cgroup/{file}"), text).unwrap();
    write("cgroup.subtree_control", "+cpuset");
    fs::create_dir("/sys/fs/cgroup/pool").unwrap();
    write("pool/cgroup.procs", "0");
    for refused in [NO_FILTER, DOCKER] {
        write("pool/cpuset.mems", "0");
        let [any, named] = [builder(), builder().node(0)].map(|it| it.build().unwrap());
        assert_on(&[0], grow(&any, refused, 4 * MIB));
        write("pool/cpuset.mems", "1-2");
        assert_on(&[1], grow(&any, refused, 4 * MIB));
        assert_fails(grow(&any, refused, TOO_MUCH), OutOfMemory, &["on node 1,"]);
        assert_fails(grow(&named, refused, 4 * MIB), OutOfMemory, &["now rules out"]);
        assert_fails(pin(builder().node(0), refused, MIB), InvalidInput, &["one of [1, 2]"]);
        // The default maximum is half of what the nodes have.
        assert_fails(pin(PinnedPool::builder(), refused, 300 * MIB), Exhausted, &["maximum"]);
        write("pool/cpuset.mems", "2");
        assert_on(&[2], grow(&any, refused, 4 * MIB));
    }
    write("cgroup.procs", "0");
}
