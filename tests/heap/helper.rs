//! The helper takes faults off the workers, and is otherwise not to be noticed.

use crate::support::kernel::{allowed_cpus, count_faults, field, helpers, list, resident, threads};
use crate::support::*;
use numaheap::stats;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

/// Grows the heap until it has a helper, and returns the blocks and the helper's folder in /proc.
fn with_helper() -> (Vec<Block>, PathBuf) {
    let held = blocks(96 * MIB, CHUNK);
    eventually("a helper runs", || !helpers().is_empty());
    (held, helpers().remove(0))
}

/// Whether the thread sleeps throughout a pause. This allocates nothing meanwhile, as that would
/// rightly wake a helper.
fn sleeps_through(status: &File, milliseconds: u64) -> bool {
    let (mut before, mut after) = ([0; 4 * KIB], [0; 4 * KIB]);
    status.read_at(&mut before, 0).unwrap();
    pause(milliseconds);
    status.read_at(&mut after, 0).unwrap();
    fn activity(status: &[u8]) -> impl Iterator<Item = &str> {
        let lines = str::from_utf8(status).unwrap().lines();
        lines.filter(|line| line.starts_with("State") || line.contains("ctxt_switches"))
    }
    activity(&before).eq(activity(&after)) && activity(&after).any(|line| line.contains("sleeping"))
}

#[test]
fn it_starts_only_once_the_heap_is_large() {
    in_child(|| {
        for _ in 0..20 {
            drop((blocks(4 * MIB, 4 * KIB), Block::filled(CHUNK)));
        }
        assert_eq!(threads().len(), 2, "the harness has two");
        let _held = with_helper();
    });
}

#[test]
fn small_blocks_alone_and_one_large_block_alone_start_it() {
    for size in [KIB, 96 * MIB] {
        in_child(|| {
            let _held = blocks(96 * MIB, size);
            eventually("a helper runs", || !helpers().is_empty());
        });
    }
}

#[test]
fn there_is_one_for_each_node_in_use() {
    in_child(|| {
        std::thread::scope(|scope| {
            (0..8).for_each(|_| drop(scope.spawn(|| blocks(48 * MIB, CHUNK))))
        });
        let _held = with_helper();
        check!(helpers().len(), <= stats().nodes().len());
    });
}

#[test]
fn off_means_no_thread() {
    Child::new().with("HELPER", "off").run(|| {
        exercise();
        assert_eq!(threads().len(), 2, "the harness has two");
    });
}

#[test]
fn it_takes_the_faults_of_a_worker_that_pauses_between_chunks() {
    for pages in ["transparent", "off"] {
        Child::new().with("HUGE_PAGES", pages).run(|| {
            let is_stocked = || (0..100).any(|_| (pause(3), stats().stock >= CHUNK).1);
            let (mut chunks, mut faulted) = (0, 0);
            // Demand fades if this machine stalls the worker. A new burst then revives it.
            eventually("32 chunks have been in stock", || {
                numaheap::trim();
                // A small request after the burst would be answered with stock in small pieces.
                let mut held = Vec::with_capacity(20 + 32);
                held.extend((0..20).map(|_| Block::filled(CHUNK)));
                while chunks < 32 && is_stocked() {
                    // A chunk that the worker faults in costs it four faults, or 2,048.
                    faulted += usize::from(count_faults(|| held.push(Block::filled(CHUNK))).1 >= 4);
                    chunks += 1;
                }
                chunks == 32
            });
            // Pages show as stock for an instant while the helper claims them.
            check!(faulted, <= 2);
            check!(stats().prefaulted_by_helper, >= 32 * CHUNK as u64);
        });
    }
}

#[test]
fn its_stock_is_modest_and_goes_back_when_demand_ends() {
    Child::new().with("DECAY", "500ms").run(|| {
        let _held = blocks(256 * MIB, CHUNK);
        eventually("it has prefaulted", || stats().prefaulted_by_helper > 0);
        eventually("the stock has gone", || resident() < 260 * MIB);
        check!(kernel::peak(), < 256 * MIB * 5 / 4);
    });
}

#[test]
fn with_prefaulting_off_it_stocks_nothing() {
    Child::new().with("PREFAULT", "off").run(|| {
        let _held = (with_helper(), blocks(128 * MIB, CHUNK));
        pause(200);
        assert_eq!(stats().prefaulted_by_helper, 0);
    });
}

#[test]
fn it_makes_no_wake_ups_when_idle() {
    let cpu = allowed_cpus()[0].to_string();
    for (decay, helper) in [("100ms", "auto"), ("never", "auto"), ("100ms", &cpu)] {
        Child::new().with("DECAY", decay).with("HELPER", helper).run(|| {
            let (mut held, helper) = with_helper();
            let sleeper = Worker::start();
            sleeper.run(|| drop(mixed_blocks(16 * MIB, 1)));
            held.truncate(4);
            let status = File::open(helper.join("status")).unwrap();
            // Longer than its longest tick.
            eventually("it sleeps for over a second", || sleeps_through(&status, 1200));
        });
    }
}

#[test]
fn it_blocks_every_signal_and_leaves_the_workers_mask_alone() {
    in_child(|| {
        let blocked = |thread: &Path| {
            u64::from_str_radix(&field(thread.join("status"), "SigBlk"), 16).unwrap()
        };
        let ours = blocked(Path::new("/proc/thread-self"));
        let (_held, helper) = with_helper();
        for signal in (1..32).chain(libc::SIGRTMIN()..=libc::SIGRTMAX()) {
            let unblockable = [libc::SIGKILL, libc::SIGSTOP].contains(&signal);
            assert!(unblockable || blocked(&helper) >> (signal - 1) & 1 == 1, "signal {signal}");
        }
        assert_eq!(blocked(Path::new("/proc/thread-self")), ours);
    });
}

#[test]
fn it_keeps_to_its_dedicated_cpu_and_leaves_the_workers_alone() {
    let [_, .., cpu] = allowed_cpus()[..] else { return skip("there is only one CPU") };
    Child::new().with("HELPER", cpu.to_string()).run(|| {
        let ours = allowed_cpus();
        let (_held, helper) = with_helper();
        eventually("it has moved", || {
            list(&field(helper.join("status"), "Cpus_allowed_list")) == [cpu]
        });
        assert_eq!(allowed_cpus(), ours);
    });
}

#[test]
fn it_is_not_tied_to_the_cpu_of_the_worker_that_started_it() {
    let [cpu, _, ..] = allowed_cpus()[..] else { return skip("there is only one CPU") };
    if kernel::nodes("online").len() > 1 {
        return skip("a node may have only one CPU");
    }
    in_child(|| {
        let all = allowed_cpus();
        kernel::move_to_cpu(cpu);
        let (_held, helper) = with_helper();
        eventually("it may run anywhere", || {
            list(&field(helper.join("status"), "Cpus_allowed_list")) == all
        });
    });
}

#[test]
fn it_does_not_keep_a_process_from_exiting() {
    // The child would be killed as hung long before this decay time is up.
    Child::new().with("DECAY", "10h").run(|| drop(with_helper()));
}
