//! The 8 MiB workloads and their measurement, shared by `numaheap scale` and the `chunks` and
//! `pipeline` examples.
//!
//! A *trial* is one run of one workload by one method. Each has a process to itself, so that a
//! cold heap is cold: the program starts itself again with the trial in a variable, and the child
//! prints a [`Sample`]. A *contest* is several rounds in which each method has one trial.
//!
//! A program that runs trials makes [`Chosen`] its global allocator, and calls [`serve_trial`] first.

pub mod account;
mod allocator;
mod chunks;
mod contest;
mod first_touch;
mod peer;
mod pipeline;
mod race;
mod table;
mod trial;

pub use allocator::Chosen;
pub use contest::{Contest, Outcome, caveats, free_memory, thread_counts};
pub use peer::Peer;
pub use table::{Size, counted, percent, table};
pub use trial::{Method, Sample, Work, Workload, serve_trial};

/// An error here is a sentence for the user.
pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;
