//! Loom models of the heap's protocols, on the files that ship.
//!
//! Those files are compiled here under their usual paths. `sync` stands in for their atomics,
//! futexes and fences, and `surroundings` for the parts of the heap that they call.

#![allow(dead_code, unused_imports)]

#[path = "../../src/sys/bell.rs"]
mod bell;
#[path = "../../src/thread/bin.rs"]
mod bin;
#[path = "../../src/thread/cache.rs"]
mod cache;
#[path = "../../src/sys/lock.rs"]
mod lock;
#[path = "../../src/node/permanent.rs"]
mod permanent;
#[path = "../../src/thread/slots.rs"]
mod slots;
#[path = "../../src/thread/sweep.rs"]
mod sweep;
#[path = "../../src/node/tray.rs"]
mod tray;
#[path = "../../src/policy/units.rs"]
mod units;

mod surroundings;
mod sync;
mod world;

use surroundings::{node, policy, sampling, sys, thread};

mod caches;
mod primitives;
mod trays;
