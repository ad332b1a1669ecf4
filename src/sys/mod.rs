//! Every system call, and all that is read from `/sys` and `/proc`.
//!
//! Nothing here allocates, unwinds or takes a lock, so all of it may run inside the allocator.

#![allow(unsafe_code)]

mod cgroup;
pub mod file;
#[cfg(test)]
pub mod fixture;
pub mod headroom;
pub mod ids;
pub mod stderr;
pub mod topology;
