//! Sizes in these fixtures are in MiB, on a machine that has 8,000 with 6,000 available.

use super::*;
use crate::sys::fixture::Tree;

const MIB: usize = 1 << 20;
const V1_UNLIMITED: usize = usize::MAX / 2 / MIB;

fn host(membership: &str) -> Tree {
    let tree = Tree::new();
    let meminfo = "MemTotal:  8192000 kB\nMemFree:  1 kB\nMemAvailable:  6144000 kB\n";
    tree.write("proc/meminfo", meminfo).write("proc/self/cgroup", membership);
    tree
}

/// A group of version 2 whose usage includes 30 MiB of file cache and 5 of shared memory.
fn v2(tree: &Tree, directory: &str, max: Option<usize>, high: Option<usize>, current: usize) {
    let limit = |mib: Option<usize>| mib.map_or("max\n".into(), |mib| format!("{}\n", mib * MIB));
    let stat = format!("file {}\ninactive_file {}\nactive_file {}\n", 35 * MIB, 10 * MIB, 20 * MIB);
    tree.write(&format!("{directory}/cgroup.controllers"), "memory\n")
        .write(&format!("{directory}/memory.max"), limit(max))
        .write(&format!("{directory}/memory.high"), limit(high))
        .write(&format!("{directory}/memory.current"), limit(Some(current)))
        .write(&format!("{directory}/memory.stat"), stat);
}

/// A group of version 1 whose usage includes 30 MiB of its descendants' file cache.
fn v1(tree: &Tree, directory: &str, limit: usize, inherited: usize, usage: usize) {
    let stat = format!(
        "active_file 0\nhierarchical_memory_limit {}\ntotal_inactive_file {}\ntotal_active_file {}\n",
        inherited.min(limit) * MIB,
        10 * MIB,
        20 * MIB
    );
    tree.write(&format!("{directory}/memory.limit_in_bytes"), (limit * MIB).to_string())
        .write(&format!("{directory}/memory.usage_in_bytes"), (usage * MIB).to_string())
        .write(&format!("{directory}/memory.stat"), stat);
}

/// The limit and what is available of everything that is visited, on a small stack.
fn all(tree: &Tree) -> Vec<(usize, usize)> {
    let mut seen = Vec::new();
    let read =
        || each_under(tree.root(), &mut |room| seen.push((room.limit / MIB, room.available / MIB)));
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(48 << 10);
        thread.spawn_scoped(scope, read).unwrap();
    });
    seen
}

fn cgroups(tree: &Tree) -> Vec<(usize, usize)> {
    all(tree).split_off(1)
}

#[test]
fn ram_comes_first_and_counts_what_the_kernel_calls_available() {
    assert_eq!(all(&host("0::/\n")), [(8000, 6000)]);
}

/// Lays out nodes 0 and 2. Of the kernel's memory on each, three quarters can be reclaimed.
fn with_nodes(tree: &Tree) -> &Tree {
    let rows = [
        ("MemTotal", 4000),
        ("MemFree", 10),
        ("Inactive(file)", 2000),
        ("SReclaimable", 300),
        ("SUnreclaim", 80),
        ("PageTables", 20),
    ];
    for node in [0, 2] {
        let meminfo = rows.map(|(key, mib)| format!("Node {node} {key}: {} kB\n", mib << 10));
        tree.write(&format!("sys/devices/system/node/node{node}/meminfo"), meminfo.concat());
    }
    tree.write("sys/devices/system/node/online", "0,2\n")
}

#[test]
fn where_meminfo_is_hidden_or_masked_the_nodes_show_the_cache() {
    let tree = Tree::new();
    assert_eq!(all(with_nodes(&tree)), [(8000, 4620)]);
    assert_eq!(all(tree.write("proc/meminfo", "")), [(8000, 4620)]);
}

#[test]
fn reclaimable_slab_is_available_in_version_2() {
    let tree = host("0::/\n");
    v2(&tree, "sys/fs/cgroup", Some(500), None, 490);
    let stat = format!("slab_reclaimable {}\nslab_unreclaimable {MIB}\n", 400 * MIB);
    assert_eq!(cgroups(tree.write("sys/fs/cgroup/memory.stat", stat)), [(500, 410)]);
}

#[test]
fn version_1_has_the_machines_share_of_reclaimable_slab() {
    let tree = Tree::new();
    v1(&tree, "sys/fs/cgroup/memory", 500, 500, 490);
    tree.write("sys/fs/cgroup/memory/memory.kmem.usage_in_bytes", (400 * MIB).to_string());
    assert_eq!(cgroups(&tree), [(500, 40)]);
    assert_eq!(cgroups(with_nodes(&tree)), [(500, 340)]);
    let meminfo = "SReclaimable: 900 kB\nSUnreclaim: 50 kB\nKernelStack: 50 kB\n";
    assert_eq!(cgroups(tree.write("proc/meminfo", meminfo)), [(500, 400)]);
}

#[test]
fn every_ancestor_that_binds_is_visited_with_its_lower_limit() {
    let tree = host("0::/a/b/c:d/e\n");
    v2(&tree, "sys/fs/cgroup/a/b/c:d/e", Some(500), Some(400), 130);
    v2(&tree, "sys/fs/cgroup/a/b/c:d", None, None, 130);
    v2(&tree, "sys/fs/cgroup/a/b", Some(9000), None, 130);
    v2(&tree, "sys/fs/cgroup/a", Some(1000), Some(2000), 980);
    v2(&tree, "sys/fs/cgroup/sibling", Some(1), None, 0);
    v2(&tree, "sys/fs", Some(1), None, 0);
    assert_eq!(cgroups(&tree), [(400, 300), (1000, 50)]);
}

#[test]
fn a_group_without_the_controller_is_bound_by_its_parent() {
    let tree = host("0::/a/b\n");
    tree.write("sys/fs/cgroup/a/b/cgroup.controllers", "");
    v2(&tree, "sys/fs/cgroup/a", Some(200), None, 130);
    assert_eq!(cgroups(&tree), [(200, 100)]);
}

#[test]
fn available_stays_between_nothing_and_the_limit_and_follows_a_resize() {
    let tree = host("0::/\n");
    v2(&tree, "sys/fs/cgroup", None, Some(100), 200);
    assert_eq!(cgroups(&tree), [(100, 0)]);
    v2(&tree, "sys/fs/cgroup", Some(300), None, 1);
    assert_eq!(cgroups(&tree), [(300, 300)]);
}

#[test]
fn version_1_has_the_controller_where_both_are_mounted() {
    for membership in ["4:cpu,memory:/a/b\n3:pids:/x\n0::/y\n", "0::/y\n4:memory:/a/b\n"] {
        let tree = host(membership);
        v1(&tree, "sys/fs/cgroup/memory/a/b", V1_UNLIMITED, 700, 50);
        v1(&tree, "sys/fs/cgroup/memory/a", 700, 700, 230);
        v1(&tree, "sys/fs/cgroup/memory", V1_UNLIMITED, V1_UNLIMITED, 900);
        tree.write("sys/fs/cgroup/memory/release_agent", "");
        assert_eq!(cgroups(&tree), [(700, 500)]);
        tree.write("sys/fs/cgroup/memory/a/memory.use_hierarchy", "0\n");
        assert_eq!(cgroups(&tree), []);
    }
}

#[test]
fn a_container_sees_its_group_at_the_top_of_the_mount_and_a_hidden_parents_limit() {
    let tree = host("4:memory:/ecs/a\\x2db/job\n");
    let overlay = format!("1 0 0:1 / / rw - overlay overlay lowerdir={}\n", "/layer:".repeat(900));
    let cpu = "2 1 0:2 /ecs /sys/fs/cgroup/cpu ro - cgroup cgroup rw,cpu\n";
    let memory =
        "3 1 0:3 /ecs/a\\134x2db /sys/fs/cgroup/memory ro master:9 - cgroup cgroup rw,memory\n";
    tree.write("proc/self/mountinfo", overlay + cpu + memory);
    v1(&tree, "sys/fs/cgroup/memory/job", 100, 600, 40);
    v1(&tree, "sys/fs/cgroup/memory", V1_UNLIMITED, 600, 130);
    assert_eq!(cgroups(&tree), [(100, 90), (600, 500)]);
}

#[test]
fn of_several_unusual_mounts_the_one_that_shows_most_is_used() {
    let mut mounts = [
        "1 0 0:1 /jobs/7 /own rw - cgroup2 none rw\n",
        "2 0 0:1 / /my\\040groups rw - cgroup2 none rw\n",
        "3 0 0:1 /job /other rw - cgroup2 none rw\n",
    ];
    let tree = host("0::/jobs/7\n");
    v2(&tree, "own", Some(100), None, 30);
    v2(&tree, "my groups/jobs/7", Some(100), None, 30);
    v2(&tree, "my groups/jobs", Some(200), None, 30);
    v2(&tree, "other", Some(1), None, 30);
    for _ in 0..mounts.len() {
        mounts.rotate_left(1);
        tree.write("proc/self/mountinfo", mounts.concat());
        assert_eq!(cgroups(&tree), [(100, 100), (200, 200)]);
    }
}

#[test]
fn a_path_that_is_not_under_the_mount_means_its_top() {
    let tree = host("0::/kubepods/pod1/c\n");
    tree.write("proc/self/mountinfo", "1 0 0:1 / /sys/fs/cgroup rw - cgroup2 none rw\n");
    v2(&tree, "sys/fs/cgroup", Some(256), None, 86);
    assert_eq!(cgroups(&tree), [(256, 200)]);
}

#[test]
fn a_process_outside_its_namespace_is_bound_only_by_groups_that_hold_it() {
    let tree = host("0::/../moved\n");
    let own = "1 0 0:1 / /sys/fs/cgroup rw - cgroup2 none rw\n";
    tree.write("proc/self/mountinfo", own);
    v2(&tree, "sys/fs/cgroup", Some(256), None, 30);
    assert_eq!(cgroups(&tree), []);
    tree.write("proc/self/mountinfo", format!("{own}2 0 0:1 /.. /host rw - cgroup2 none rw\n"));
    v2(&tree, "host/moved", Some(64), None, 30);
    assert_eq!(cgroups(&tree), [(64, 64)]);
}

#[test]
fn without_proc_sysinfo_gives_the_ram_and_the_mount_a_containers_limit() {
    let tree = Tree::new();
    let [(total, available)] = all(&tree)[..] else { panic!("expected the machine alone") };
    // SAFETY: `sysconf` has no preconditions.
    let [pages, page] =
        [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE].map(|name| unsafe { libc::sysconf(name) });
    assert_eq!(total, pages as usize * page as usize / MIB);
    let [kernels] = file::sizes(format_args!("/proc/meminfo"), ["MemAvailable:"]).unwrap();
    assert!((kernels.unwrap() / MIB * 99 / 100..total).contains(&available), "{available}");
    v1(&tree, "sys/fs/cgroup/memory", 64, 64, 40);
    assert_eq!(cgroups(&tree), [(64, 54)]);
}

#[test]
fn only_mode_2_is_strict_overcommit() {
    let tree = Tree::new();
    assert!(!overcommit_is_strict_under(tree.root()));
    for (mode, strict) in [("0\n", false), ("1\n", false), ("2\n", true)] {
        tree.write("proc/sys/vm/overcommit_memory", mode);
        assert_eq!(overcommit_is_strict_under(tree.root()), strict);
    }
}

/// With `--nocapture` this prints what it finds, to compare with a cgroup that was set up by hand.
#[test]
fn this_machine_has_ram_and_no_limit_above_it() {
    let mut seen = Vec::new();
    each(|room| seen.push(room));
    println!("{seen:?}");
    assert!(seen[0].available > 0);
    assert!(seen.iter().all(|room| room.available <= room.limit && room.limit <= seen[0].limit));
}
