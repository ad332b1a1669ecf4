//! The libraries that are preloaded, the programs that run on them, and the targets.

use crate::catalog::OURS;
use crate::results::{Row, SECONDS};
use crate::targets::Limit;

pub const GLIBC: &str = "glibc";

/// Each allocator with what goes into `LD_PRELOAD`. The peers are Debian's, on their defaults.
pub const LIBRARIES: &[(&str, &str)] = &[
    (OURS, concat!(env!("CARGO_MANIFEST_DIR"), "/../../target/release/libnumaheap.so")),
    (GLIBC, ""),
    ("jemalloc", "libjemalloc.so.2"),
    ("mimalloc", "libmimalloc.so.2"),
    ("tcmalloc", "libtcmalloc_minimal.so.4"),
    ("tbbmalloc", "libtbbmalloc_proxy.so.2"),
];

/// Paths are relative to the harness's own folder.
pub const PIPELINE_SOURCE: &str = "../../capi/examples/pipeline.cpp";
pub const PIPELINE: &str = "target/entrants/tbb-pipeline";

/// Debian's own, which sees Debian's NumPy.
const PYTHON: &str = "/usr/bin/python3";

pub struct Workload {
    pub name: &'static str,
    pub command: &'static [&'static str],
    pub env: &'static [(&'static str, &'static str)],
    /// More memory than a run needs under a reasonable allocator. It is zero for a program so
    /// small that it gets the pages that its last run has freed.
    pub mebibytes: usize,
    /// The rounds that count as one run, for a program that is too short to time once.
    pub repeats: usize,
    pub target: Target,
}

pub struct Target {
    pub what: &'static str,
    pub limit: Limit,
    pub figure: fn(&Row) -> Option<f64>,
}

const FASTEST: Target = Target {
    what: "time / the best peer's",
    limit: Limit::Under(1.0),
    figure: |row| row.to_best(OURS, peers()),
};
const LEVEL: Target = Target { limit: Limit::AtMost(1.03), ..FASTEST };
const QUICK_START: Target = Target {
    what: "ms more than on glibc",
    limit: Limit::Under(0.3),
    figure: |row| Some(1e3 * row.excess(OURS, GLIBC, SECONDS)?),
};

pub const WORKLOADS: &[Workload] = &[
    workload("tbb", &[PIPELINE], 512, FASTEST),
    Workload {
        // No operation here uses BLAS, whose idle threads would spin on the other cores.
        env: &[("OPENBLAS_NUM_THREADS", "1")],
        ..workload("numpy", &[PYTHON, "preloaded/temporaries.py"], 1024, FASTEST)
    },
    Workload {
        env: &[("PYTHONMALLOC", "malloc"), ("PYTHONHASHSEED", "0")],
        ..workload("python", &[PYTHON, "preloaded/objects.py"], 256, LEVEL)
    },
    workload("compile", &["g++", "-O2", "-S", "-o-", PIPELINE_SOURCE], 512, LEVEL),
    // This one only loads the library, since it never calls `malloc`.
    Workload { repeats: 50, ..workload("true", &["/bin/true"], 0, QUICK_START) },
    // This one sets a heap up, and makes blocks of a dozen sizes as it loads its locale.
    Workload {
        repeats: 50,
        env: &[("LC_ALL", "C.UTF-8")],
        ..workload("echo", &["/bin/echo"], 0, QUICK_START)
    },
];

const fn workload(
    name: &'static str,
    command: &'static [&'static str],
    mebibytes: usize,
    target: Target,
) -> Workload {
    Workload { name, command, env: &[], mebibytes, repeats: 1, target }
}

/// The names of the allocators other than ours.
pub fn peers() -> impl Iterator<Item = &'static str> {
    LIBRARIES.iter().map(|&(name, _)| name).filter(|&name| name != OURS)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::tests::row;

    #[test]
    fn targets_are_met_and_missed() {
        let is_met = |target: Target, ours| {
            let row = row("", &[(OURS, ours), (GLIBC, 0.0011), ("tbbmalloc", 0.001)]);
            target.limit.allows((target.figure)(&row).unwrap())
        };
        assert!(is_met(FASTEST, 0.00099) && !is_met(FASTEST, 0.00101));
        assert!(is_met(LEVEL, 0.00102) && !is_met(LEVEL, 0.00104));
        assert!(is_met(QUICK_START, 0.00139) && !is_met(QUICK_START, 0.00141));
    }
}
