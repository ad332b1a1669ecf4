//! Arithmetic only: sizes, margins and searches, testable without any memory.

pub mod bins;
pub mod class;
pub mod decay;
pub mod gaps;
pub mod margins;
pub mod page_map;
pub mod stock;
pub mod units;
