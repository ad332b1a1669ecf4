//! Per-thread caches, and the way from a miss in one down to the arenas.
//!
//! A [`Cache`](cache::Cache) has a [bin] of free blocks for each class, and a few [slots] for
//! chunks. A hit in either takes no lock and makes no system call. `small` and `large` deal with
//! misses, and `resize` with `realloc`. When an arena has no resident pages to give, `supply`
//! decides where more come from, and first has [`sweep`] take what other threads hold idle.
//!
//! [`life::each_lock`] gives the order of the locks, which come before the arenas'.

#![allow(unsafe_code)]

mod bin;
pub mod cache;
pub mod large;
pub mod life;
mod local;
pub mod resize;
#[cfg(feature = "profile")]
pub mod sampling;
mod slots;
pub mod small;
pub mod supply;
pub mod sweep;
