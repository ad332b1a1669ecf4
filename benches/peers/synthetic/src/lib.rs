//! The synthetic workloads, and the tools that every workload is written with.
//!
//! A workload is an ordinary Rust function that knows nothing of the allocator beneath it. It is
//! seeded, and returns a checksum of what it read back from its blocks, which must be the same
//! under every allocator.

mod block;
mod footprint;
mod large;
pub mod latency;
mod run;
mod sharing;
mod small;

pub use run::{Checksum, Run};

/// A workload's name on the command line, and its code.
pub type Workload = (&'static str, fn(&mut Run) -> Checksum);

/// The workloads of the `synthetic` program.
pub const WORKLOADS: &[Workload] = &[
    ("chunks", large::chunks),
    ("chunks-reserved", large::chunks_reserved),
    ("chunks-floor", large::chunks_floor),
    ("paced", large::paced),
    ("paced-floor", large::paced_floor),
    ("chunk-reuse", large::chunk_reuse),
    ("growing", large::growing),
    ("buffers", large::buffers),
    ("small-churn", small::small_churn),
    ("medium-churn", small::medium_churn),
    ("trees", small::trees),
    ("aged", small::aged),
    ("cached", small::cached),
    ("cached-no-alloc", small::cached_no_alloc),
    ("handoff", sharing::handoff),
    ("short-threads", sharing::short_threads),
    ("server", sharing::server),
    ("false-active", sharing::false_active),
    ("false-passive", sharing::false_passive),
    ("many-threads", footprint::many_threads),
    ("small-program", footprint::small_program),
    ("untouched", footprint::untouched),
    ("idle", footprint::idle),
];

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
