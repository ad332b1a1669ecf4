use super::*;
use crate::sys::fixture::{Tree, skip};

fn nodes(list: &str) -> NodeSet {
    NodeSet::parse(list).unwrap()
}

fn joined(numbers: impl Iterator<Item = u32>, separator: &str) -> String {
    numbers.map(|number| number.to_string()).collect::<Vec<_>>().join(separator) + "\n"
}

/// Numbered as POWER9 does: two sockets, one of them without memory, and two GPUs' memory.
fn sparse() -> Tree {
    let tree = Tree::new();
    tree.write(&format!("{NODES}/online"), "0,8,254-255\n")
        .write(&format!("{NODES}/has_memory"), "0,254-255\n")
        .write(&format!("{NODES}/node0/distance"), "10 40 80 80\n")
        .write(&format!("{NODES}/node8/distance"), "40 10 80 30\n")
        .write(&format!("{NODES}/node0/cpulist"), "0-3\n")
        .write(&format!("{NODES}/node8/cpulist"), "4-7\n")
        .write(&format!("{NODES}/node254/cpulist"), "\n")
        .write(&format!("{CPUS}/online"), "0-4,7\n");
    tree
}

#[test]
fn sparse_numbers_are_not_columns() {
    let tree = sparse();
    let machine = Topology::at(tree.root());
    assert_eq!(machine.online(), nodes("0,8,254,255"));
    assert_eq!(machine.with_memory(), nodes("0,254,255"));
    assert_eq!([0, 8, 254, 255].map(|to| machine.distance(Node(8), Node(to))), [40, 10, 80, 30]);
}

#[test]
fn the_nearest_is_itself_then_by_distance_then_by_number() {
    let tree = sparse();
    let nearest = |from, among| Topology::at(tree.root()).nearest(Node(from), &nodes(among));
    assert_eq!(nearest(8, "0,8,255"), Some(Node(8)));
    assert_eq!(nearest(8, "0,254,255"), Some(Node(255)));
    assert_eq!(nearest(0, "254,255"), Some(Node(254)));
    assert_eq!(nearest(8, "1,254"), Some(Node(254)));
    assert_eq!(nearest(8, ""), None);
}

#[test]
fn offline_cpus_are_left_out() {
    let tree = sparse();
    let cpus = [0, 8, 254, 3].map(|node| Topology::at(tree.root()).cpus(Node(node)).to_string());
    assert_eq!(cpus, ["0-3", "4,7", "", ""]);
}

#[test]
fn the_largest_machine_is_read_on_a_small_stack() {
    let tree = Tree::new();
    let row = (0..1024).map(|to| if to == 1000 { 11 } else { 100 + to % 100 });
    tree.write(&format!("{NODES}/online"), "0-1023\n")
        .write(&format!("{NODES}/node70/distance"), joined(row, " "))
        .write(&format!("{NODES}/node70/cpulist"), joined((1..8192).step_by(2), ","))
        .write(&format!("{CPUS}/online"), "0-8191\n");
    let read = move || {
        let machine = Topology::at(tree.root());
        assert_eq!(machine.online().len(), 1024);
        assert_eq!(machine.distance(Node(70), Node(1023)), 123);
        assert_eq!(machine.nearest(Node(70), &nodes("71-1023")), Some(Node(1000)));
        assert!(machine.cpus(Node(70)).iter().eq((1..8192).step_by(2)));
    };
    let thread = std::thread::Builder::new().stack_size(32 << 10);
    thread.spawn(read).unwrap().join().unwrap();
}

#[test]
fn a_hidden_or_masked_sys_is_one_node() {
    let (hidden, masked) = (Tree::new(), Tree::new());
    masked.write(&format!("{NODES}/online"), "").write(&format!("{THP}/hpage_pmd_size"), "0\n");
    for machine in [Topology::at(hidden.root()), Topology::at(masked.root())] {
        assert_eq!(machine.try_online(), None);
        assert_eq!([machine.online(), machine.with_memory()], [nodes("0"); 2]);
        assert!(machine.cpus(Node(0)).is_empty());
        assert_eq!([0, 1].map(|to| machine.distance(Node(0), Node(to))), [10, 20]);
        assert_eq!(machine.nearest(Node(0), &nodes("2-3")), Some(Node(2)));
        assert_eq!(machine.memory(Node(0)), None);
        assert_eq!(machine.transparent_huge_pages(), Thp::Madvise);
        assert_eq!(machine.huge_page_size(), None);
    }
}

#[test]
fn without_numa_every_cpu_is_on_node_zero() {
    let tree = Tree::new();
    tree.write(&format!("{CPUS}/online"), "0-5\n");
    assert_eq!([0, 1].map(|node| Topology::at(tree.root()).cpus(Node(node)).len()), [6, 0]);
}

#[test]
fn available_memory_counts_page_cache_and_slab_but_not_anonymous_pages() {
    let tree = Tree::new();
    let rows = [
        ("MemTotal", 9000),
        ("MemFree", 100),
        ("Active", 5020),
        ("Active(anon)", 5000),
        ("Active(file)", 20),
        ("Inactive(file)", 3),
        ("Slab", 1000),
        ("SReclaimable", 400),
        ("SUnreclaim", 600),
    ];
    let meminfo = rows.map(|(key, kib)| format!("Node 8 {key}: {kib:9} kB\n"));
    tree.write(&format!("{NODES}/node8/meminfo"), meminfo.concat());
    let expected = NodeMemory { total: 9000 << 10, available: 523 << 10 };
    assert_eq!(Topology::at(tree.root()).memory(Node(8)), Some(expected));
}

#[test]
fn a_pci_address_is_found_in_every_spelling() {
    let tree = Tree::new();
    tree.write("sys/bus/pci/devices/0000:3b:00.0/numa_node", "8\n")
        .write("sys/bus/pci/devices/0000:3c:00.0/numa_node", "-1\n");
    let node = |id| Topology::at(tree.root()).node_of_pci_device(id);
    for id in ["0000:3b:00.0", "0000:3B:00.0", "00000000:3B:00.0", "3b:00.0\n"] {
        assert_eq!(node(id), Some(Node(8)), "{id}");
    }
    for id in ["0000:3c:00.0", "0001:3b:00.0", "0:0:3b:00.0", "gpu", ""] {
        assert_eq!(node(id), None, "{id}");
    }
}

#[test]
fn the_setting_for_the_huge_page_size_overrides_the_general_one() {
    let tree = Tree::new();
    let machine = Topology::at(tree.root());
    tree.write(&format!("{THP}/enabled"), "[always] madvise never\n")
        .write(&format!("{THP}/hpage_pmd_size"), "33554432\n")
        .write(&format!("{THP}/hugepages-2048kB/enabled"), "always inherit madvise [never]\n");
    assert_eq!(machine.huge_page_size(), Some(32 << 20));
    assert_eq!(machine.transparent_huge_pages(), Thp::Always);
    for (choices, expected) in [
        ("always [inherit] madvise never\n", Thp::Always),
        ("always inherit [madvise] never\n", Thp::Madvise),
        ("always inherit madvise [never]\n", Thp::Never),
    ] {
        tree.write(&format!("{THP}/hugepages-32768kB/enabled"), choices);
        assert_eq!(machine.transparent_huge_pages(), expected);
    }
}

#[test]
fn this_machine_agrees_with_getcpu() {
    let machine = Topology::SYSTEM;
    if machine.try_online().is_none() {
        return skip("/sys lists no nodes here");
    }
    let (mut cpu, mut node) = (0u32, 0u32);
    // SAFETY: both pointers are to live integers, and the third argument is unused.
    let result = unsafe { libc::syscall(libc::SYS_getcpu, &raw mut cpu, &raw mut node, 0usize) };
    assert_eq!(result, 0);
    assert!(machine.online().contains(node));
    assert!(machine.cpus(Node(node)).contains(cpu));
    let home = machine.nearest(Node(node), &machine.with_memory()).unwrap();
    assert!(machine.memory(home).unwrap().total > 0);
}
