//! The main job as programs really do it: producers grow vectors to about 8 MiB and pass them to
//! consumers, which read and drop them.
//!
//!     cargo run --release --example pipeline
//!
//! The allocators take turns, each run in a fresh process. The workload itself is in
//! `src/bench/pipeline.rs`; `numaheap scale` runs it at other sizes.

#[cfg(target_os = "linux")]
use numaheap::internal::bench;

#[cfg(target_os = "linux")]
#[global_allocator]
static ALLOCATOR: bench::Chosen = bench::Chosen;

#[cfg(target_os = "linux")]
fn main() -> bench::Result<()> {
    use bench::{Contest, Method, Work, Workload};

    const RUNS: usize = 5;
    const VECTORS: usize = 512;

    bench::serve_trial();
    println!("{VECTORS} vectors grown to 6-8 MiB and passed on; medians of {RUNS} runs.");
    println!("The floor writes and reads the same bytes in a few resident buffers.");
    bench::caveats().iter().for_each(|line| println!("{line}"));

    for pairs in bench::thread_counts(std::thread::available_parallelism()?.get().div_ceil(2)) {
        let contest = Contest {
            work: Work {
                workload: Workload::Pipeline,
                chunk: 8 << 20,
                count: VECTORS,
                threads: 2 * pairs,
            },
            methods: vec![Method::System, Method::Cold, Method::Floor],
            runs: RUNS,
            nodes: None,
        };
        println!("\n{pairs} producing, {pairs} consuming");
        print!("{}", bench::table(&contest.run()?));
    }
    Ok(())
}

#[cfg(not(target_os = "linux"))]
fn main() {
    eprintln!("Nothing to compare: on this system numaheap is the system allocator.");
}
