//! Arithmetic only: sizes, margins and searches, testable without any memory.

pub mod backing;
pub mod band;
pub mod bins;
pub mod class;
pub mod credit;
pub mod decay;
pub mod gaps;
pub mod growth;
pub mod habit;
pub mod hunch;
pub mod margins;
pub mod page_map;
pub mod stock;
pub mod units;
pub mod writers;
