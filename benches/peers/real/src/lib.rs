//! Real crates doing ordinary work. Inputs are generated from a seed before the clock starts.

mod batches;
mod parsing;
mod service;
mod words;

use synthetic::Workload;

/// The workloads of the `real` program.
pub const WORKLOADS: &[Workload] = &[
    ("json", parsing::json),
    ("json-tree", parsing::json_tree),
    ("syn", parsing::syn),
    ("regex", parsing::regex),
    ("maps", words::maps),
    ("rayon", words::rayon),
    ("tokio", service::tokio),
    ("arrow", batches::arrow),
];
