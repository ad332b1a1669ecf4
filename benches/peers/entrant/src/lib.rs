//! A program under one allocator, which runs one workload and prints its figures as JSON.
//!
//! Exactly one feature names the allocator. The feature `latency` times single calls.

use std::num::NonZeroUsize;
use std::{env, process};

use synthetic::{Run, Workload};

#[cfg(feature = "numaheap")]
const RESERVE: Option<fn(usize)> = Some(|bytes| numaheap::reserve(bytes).expect("reserve"));
#[cfg(not(feature = "numaheap"))]
const RESERVE: Option<fn(usize)> = None;

/// The peers' Rust wrappers have no such call.
fn trim() {
    #[cfg(feature = "numaheap")]
    numaheap::trim();
    #[cfg(feature = "glibc")]
    // SAFETY: the call has no preconditions.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Runs the workload that the command line names: `WORKLOAD [THREADS]`.
pub fn main(workloads: &[Workload]) {
    // Its manual begins every program so.
    #[cfg(feature = "tcmalloc")]
    tcmalloc_better::TCMalloc::process_background_actions_thread();

    let Some((&(_, work), threads)) = arguments(workloads) else {
        let names: Vec<_> = workloads.iter().map(|workload| workload.0).collect();
        eprintln!("arguments: WORKLOAD [THREADS, at least 1]");
        eprintln!("workloads: {}", names.join(", "));
        process::exit(2);
    };
    let mut run = Run::new(threads.map(usize::from), RESERVE, trim);
    let checksum = work(&mut run);
    println!("{}", run.report(checksum));
}

fn arguments(workloads: &[Workload]) -> Option<(&Workload, Option<NonZeroUsize>)> {
    let mut args = env::args().skip(1);
    let name = args.next()?;
    let workload = workloads.iter().find(|w| w.0.eq_ignore_ascii_case(&name))?;
    let threads = args.next().map(|count| count.parse()).transpose().ok()?;
    args.next().is_none().then_some((workload, threads))
}
