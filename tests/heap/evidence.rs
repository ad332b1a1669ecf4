//! Memory that the program fills gets huge pages, and memory that it does not costs nothing.

use crate::support::kernel::{
    count_faults, gives_huge_pages, on_huge_pages, page_size, peak, resident,
};
use crate::support::*;
use numaheap::stats;

/// Runs `body` with the helper and without.
#[track_caller]
fn either_way(body: impl Fn()) {
    ["auto", "off"].into_iter().for_each(|helper| Child::new().with("HELPER", helper).run(&body));
}

fn begun(size: usize, written: usize) -> Block {
    let mut block = Block::new(size);
    block.write_up_to(written);
    block
}

#[test]
fn a_cold_gigabyte_of_chunks_takes_under_eight_thousand_faults() {
    for helper in ["auto", "off"] {
        Child::new().with("HELPER", helper).needs(GIB + GIB / 8).run(|| {
            if gives_huge_pages() {
                let (chunks, faults) = count_faults(|| blocks(GIB, CHUNK));
                check!(faults, < 8000);
                check!(on_huge_pages(), >= GIB / 100 * 93);
                assert!(stats().dense_sizes().contains(&CHUNK), "{}", stats());
                chunks.iter().for_each(Block::verify);
            }
        });
    }
}

#[test]
fn filled_blocks_of_any_size_come_to_lie_on_huge_pages() {
    for size in [2 * KIB, 20 * KIB, 200 * KIB, MIB + 1, 40 * MIB] {
        Child::new().with("HELPER", "off").run(|| {
            if gives_huge_pages() {
                let _blocks = blocks(320 * MIB, size);
                check!(on_huge_pages(), > 256 * MIB, "blocks of {size}");
            }
        });
    }
}

#[test]
fn blocks_of_any_size_that_are_barely_written_cost_their_written_pages() {
    for (size, is_zeroed) in
        [(20 * KIB, false), (200 * KIB, true), (2_000_000, true), (CHUNK, false), (40 * MIB, false)]
    {
        either_way(|| {
            let new = |_| {
                let mut block = if is_zeroed { Block::zeroed(size) } else { Block::new(size) };
                block.write_up_to(10);
                block
            };
            let held: Vec<_> = (0..if size < MIB { 4000 } else { 250 }).map(new).collect();
            check!(peak(), < held.len() * page_size() + 12 * MIB, "blocks of {size}");
            assert_eq!(stats().dense_sizes(), []);
        });
    }
}

#[test]
fn a_change_to_thin_wastes_under_128_mib_whenever_it_comes() {
    for (filled, written) in [(1, 10), (5, 10), (23, 10), (30, 10), (30, 3 * MIB)] {
        either_way(|| {
            let _dense = blocks(filled * CHUNK, CHUNK);
            let thin = |_| {
                // The pause lets the helper stock up.
                pause(u64::from(stats().stock > 0));
                begun(CHUNK, written)
            };
            let _thin: Vec<_> = (0..80).map(thin).collect();
            check!(peak(), < filled * CHUNK + 80 * written + 128 * MIB, "after {filled} chunks");
            assert_eq!(stats().dense_sizes(), []);
        });
    }
}

#[test]
fn the_debts_of_several_sizes_have_one_limit() {
    either_way(|| {
        let sizes = [MIB, 2 * MIB, 4 * MIB, CHUNK, 16 * MIB];
        let _dense: Vec<_> = (0..12).map(|_| sizes.map(Block::filled)).collect();
        let before = resident();
        let scattered = |size| {
            let block = Block::new(size);
            // SAFETY: the places are within the block.
            (0..size)
                .step_by(MIB)
                .for_each(|place| unsafe { block.start().add(place).write_volatile(1) });
            block
        };
        let _thin: Vec<_> = (0..40).map(|_| sizes.map(scattered)).collect();
        check!(peak(), < before + 40 * 31 * page_size() + 128 * MIB);
    });
}

#[test]
fn memory_that_thin_blocks_would_hide_goes_back() {
    Child::new().with("DECAY", "300ms").run(|| {
        drop(blocks(512 * MIB, CHUNK));
        let _thin: Vec<_> = (0..100).map(|_| begun(CHUNK, 10)).collect();
        eventually("idle memory has gone back", || resident() < 128 * MIB);
    });
}

#[test]
fn realloc_leaves_unused_capacity_untouched() {
    either_way(|| {
        let mut held: Vec<_> = (0..100).map(|_| begun(CHUNK, 10_000)).collect();
        for size in [9 * MIB, 20 * MIB] {
            held.iter_mut().for_each(|block| block.resize(size));
        }
        held.iter().for_each(Block::verify);
        check!(peak(), < 24 * MIB);
    });
}

#[test]
fn buffers_that_grow_in_turn_are_seldom_moved() {
    for (count, step, full) in [(32, 64 * KIB, 4 * MIB), (200, 4 * KIB, MIB)] {
        either_way(|| {
            let mut held: Vec<_> = (0..count).map(|_| Block::filled(260 * KIB)).collect();
            let mut moved = 0;
            for size in (260 * KIB..=full).step_by(step) {
                for block in &mut held {
                    let before = block.start();
                    block.resize(size);
                    block.write_up_to(size);
                    moved += if block.start() == before { 0 } else { size };
                }
            }
            held.iter().for_each(Block::verify);
            check!(moved, < count * full / 2);
            check!(peak(), < count * full / 10 * 11 + 16 * MIB);
        });
    }
}

#[test]
fn buffers_that_are_all_taken_first_end_on_huge_pages() {
    for size in [MIB, CHUNK, 256 * MIB] {
        in_child(|| {
            if gives_huge_pages() {
                let held: Vec<_> = (0..256 * MIB / size).map(|_| Block::new(size)).collect();
                pause(100);
                let held: Vec<_> = on_thread(|| held.into_iter().map(Block::fill).collect());
                eventually("they are on huge pages", || on_huge_pages() > 230 * MIB);
                held.iter().for_each(Block::verify);
            }
        });
    }
}

#[test]
fn a_table_with_a_filled_start_and_scattered_writes_stays_thin() {
    in_child(|| {
        let mut table = Block::zeroed(2 * GIB);
        table.write_up_to(16 * MIB);
        for _ in 0..1000 {
            // SAFETY: the place is within the block.
            unsafe { table.start().add(fastrand::usize(16 * MIB..2 * GIB)).write_volatile(1) };
            // The helper may share its CPU with other tests.
            pause(1);
        }
        check!(peak(), < 16 * MIB + 1000 * page_size() + 128 * MIB);
    });
}

#[test]
fn stock_that_goes_back_unused_is_counted() {
    in_child(|| {
        if kernel::allowed_cpus().len() == 1 {
            return skip("with one CPU there is no stock");
        }
        let _held = blocks(256 * MIB, CHUNK);
        eventually("there is stock", || stats().stock >= CHUNK);
        numaheap::trim();
        check!(stats().prefaulted_unused, >= CHUNK as u64);
    });
}

#[test]
fn a_block_keeps_the_huge_pages_that_the_program_has_asked_for() {
    Child::new().needs(GIB).run(|| {
        if gives_huge_pages() {
            let block = Block::new(512 * MIB);
            // SAFETY: the advice changes no contents. NumPy leaves out the first page like this.
            unsafe {
                libc::madvise(block.start().add(page_size()).cast(), 511 * MIB, libc::MADV_HUGEPAGE)
            };
            let (_block, faults) = count_faults(|| block.fill());
            check!(faults, < 1500);
        }
    });
}

#[test]
fn it_does_so_while_most_of_the_programs_growth_is_on_small_pages() {
    // SAFETY: an empty range only shows whether the kernel knows the advice.
    if unsafe { libc::madvise(std::ptr::null_mut(), 0, libc::MADV_COLLAPSE) } != 0 {
        return skip("the kernel has no MADV_COLLAPSE");
    }
    Child::new().needs(GIB).run(|| {
        if gives_huge_pages() {
            let mut block = Block::new(128 * MIB);
            // SAFETY: the advice changes no contents.
            unsafe { libc::madvise(block.start().cast(), 128 * MIB, libc::MADV_HUGEPAGE) };
            let (beside, mut faults) = (kernel::Mapping::new(64 * 6 * MIB).unwrap(), 0);
            for step in 1..=64 {
                for offset in ((step - 1) * 6 * MIB..step * 6 * MIB).step_by(page_size()) {
                    // SAFETY: the byte lies in the mapping.
                    unsafe { beside.start.add(offset).write_volatile(1) };
                }
                faults += count_faults(|| block.write_up_to(step * 2 * MIB)).1;
            }
            check!(faults, < 500);
        }
    });
}

#[test]
fn a_loop_over_barely_written_blocks_soon_stops_reading_the_page_map() {
    let reads = || kernel::field("/proc/thread-self/io", "syscr").parse::<usize>().unwrap();
    if std::fs::metadata("/proc/thread-self/io").is_err() {
        return skip("the kernel does not count a thread's reads");
    }
    either_way(|| {
        let rounds = |count| (0..count).for_each(|_| Block::zeroed(4 * MIB).write_up_to(10));
        rounds(1000);
        let before = reads();
        rounds(1000);
        check!(reads() - before, < 1000);
        check!(peak(), < 16 * MIB);
    });
}

#[test]
fn a_change_to_thin_in_several_sizes_at_once_wastes_under_128_mib_too() {
    for others in [43, 46, 49] {
        Child::new().needs(GIB).run(|| {
            let sizes = || [14 * MIB, 30 * MIB, 60 * MIB].into_iter().cycle();
            let _dense = (Vec::from_iter(sizes().take(9).map(Block::filled)), blocks(others * 3 * MIB, 3 * MIB));
            let before = resident();
            let _thin = Vec::from_iter(sizes().take(36).map(scattered));
            check!(resident() - before, < 128 * MIB + 12 * 52 * page_size(), "after {others} others");
        });
    }
}

/// A block with one byte written in each huge page's worth.
fn scattered(size: usize) -> Block {
    let block = Block::new(size);
    // SAFETY: each byte is within the block.
    (0..size)
        .step_by(2 * MIB)
        .for_each(|offset| unsafe { block.start().add(offset).write_volatile(1) });
    block
}

#[test]
fn khugepaged_cannot_fill_in_a_window() {
    Child::new().with("HELPER", "off").run(|| {
        if !gives_huge_pages() {
            return;
        }
        let _dense = blocks(64 * MIB, CHUNK);
        let thin = Vec::from_iter((0..12).map(|_| scattered(CHUNK)));
        // A mapping that is open to huge pages has none that lacks just a few small ones.
        let smaps = std::fs::read_to_string("/proc/self/smaps").unwrap();
        let (mut is_ours, mut kib, mut seen) = (false, 0, 0);
        for line in smaps.lines() {
            match line.split_once(' ').unwrap() {
                ("Rss:", amount) => kib = amount.trim_matches([' ', 'k', 'B']).parse().unwrap(),
                ("VmFlags:", flags) if is_ours && flags.contains("hg") => {
                    check!(kib % 2048, < 1536);
                    seen += 1;
                }
                (range, _) if range.contains('-') => {
                    let [start, end] = [0, 1].map(|it| {
                        usize::from_str_radix(range.split('-').nth(it).unwrap(), 16).unwrap()
                    });
                    is_ours = thin.iter().any(|it| (start..end).contains(&it.start().addr()));
                }
                _ => {}
            }
        }
        check!(seen, > 0);
    });
}
