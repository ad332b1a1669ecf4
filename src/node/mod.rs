//! Per-node arenas: all the memory that no thread holds.
//!
//! An [`Arena`] owns [regions](region) of address space. It hands out [`Run`]s of pages that are
//! resident already (`arena`), makes more when there are none (`grow`, `mapping`) and gives idle
//! ones back (`purge`). Its [shards](shard) cut runs into [spans](span) of small blocks. Which
//! arena a thread uses is a matter of [`placement`], and whether it may grow, of the [`budget`].
//!
//! [`Arena::each_lock`] gives the order of the locks. No system call but the one that wakes the
//! helper runs under the lock of a shard or a region.

#![allow(unsafe_code)]

pub mod arena;
#[cfg(test)]
mod audit;
pub mod budget;
pub mod desk;
pub mod fallback;
pub mod giant;
pub mod grow;
mod mapping;
mod nursery;
pub mod permanent;
pub mod placement;
pub mod purge;
pub mod region;
pub mod run;
mod rush;
pub mod settings;
mod settle;
pub mod shard;
mod span;
mod spare;
pub mod tray;

pub use arena::Arena;
pub use run::Run;
