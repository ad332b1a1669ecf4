//! The fast paths, beside the system allocator: `cargo bench --bench fast_paths`.
//!
//! These loops never write to a block and never miss a cache, so they time the allocator's own
//! instructions. For whole workloads and other allocators, see `benches/peers`.

use std::alloc::{GlobalAlloc, Layout, System};
use std::hint::black_box;

use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, Criterion, Throughput};
use numaheap::NumaHeap;

/// Many times what a thread's bin holds, so that a batch pays for refills and flushes.
const BATCH: usize = 4096;

/// Times `$work(&allocator)` on both allocators, each inlined as it would be in a program.
macro_rules! compare {
    ($group:expr, $work:expr) => {{
        let group: &mut BenchmarkGroup<WallTime> = $group;
        group.bench_function("numaheap", |timer| timer.iter(|| $work(&NumaHeap::new())));
        group.bench_function("system", |timer| timer.iter(|| $work(&System)));
    }};
}

/// Hides a block from the optimiser, which would otherwise remove an unused allocation.
#[inline(always)]
fn checked(block: *mut u8) -> *mut u8 {
    assert!(!block.is_null(), "out of memory");
    black_box(block)
}

/// The size is a constant, as it is for a `Box`.
fn pair<const SIZE: usize>(heap: &impl GlobalAlloc) {
    pair_of(heap, Layout::new::<[u8; SIZE]>());
}

#[inline(always)]
fn pair_of(heap: &impl GlobalAlloc, layout: Layout) {
    // SAFETY: no layout here is empty, and the block is freed once, with its own layout.
    unsafe { heap.dealloc(checked(heap.alloc(layout)), layout) };
}

fn batch(heap: &impl GlobalAlloc, blocks: &mut [*mut u8]) {
    let layout = Layout::new::<[u8; 64]>();
    // SAFETY: the layout is not empty.
    blocks.fill_with(|| checked(unsafe { heap.alloc(layout) }));
    for &mut block in blocks {
        // SAFETY: each block was allocated just now, with this layout.
        unsafe { heap.dealloc(block, layout) };
    }
}

/// Doubles a block from 16 bytes to `most`, as a growing `Vec` does.
fn grow(heap: &impl GlobalAlloc, most: usize) {
    let mut layout = Layout::new::<[u8; 16]>();
    // SAFETY: no size is zero, and `layout` is always the one that `block` has.
    unsafe {
        let mut block = checked(heap.alloc(layout));
        while layout.size() < most {
            block = checked(heap.realloc(block, layout, 2 * layout.size()));
            layout = Layout::from_size_align_unchecked(2 * layout.size(), 1);
        }
        heap.dealloc(block, layout);
    }
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    let variable = || black_box(Layout::new::<[u8; 100]>());
    compare!(&mut criterion.benchmark_group("small"), pair::<64>);
    compare!(&mut criterion.benchmark_group("small, size unknown"), |heap| pair_of(
        heap,
        variable()
    ));
    compare!(&mut criterion.benchmark_group("medium"), pair::<{ 128 << 10 }>);
    compare!(&mut criterion.benchmark_group("8 MiB"), pair::<{ 8 << 20 }>);
    compare!(&mut criterion.benchmark_group("realloc to 4 KiB"), |heap| { grow(heap, 4 << 10) });
    compare!(&mut criterion.benchmark_group("realloc to 8 MiB"), |heap| { grow(heap, 8 << 20) });

    let mut blocks = vec![std::ptr::null_mut(); BATCH];
    let mut group = criterion.benchmark_group("small, in batches");
    group.throughput(Throughput::Elements(BATCH as u64));
    compare!(&mut group, |heap| batch(heap, &mut blocks));
    group.finish();

    criterion.bench_function("stats", |timer| timer.iter(numaheap::stats));
    criterion.final_summary();
}
