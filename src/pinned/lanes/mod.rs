//! Where blocks wait for a device. These protocols know nothing of the pool.

pub mod inbox;
pub mod lane;
pub mod routes;
mod table;
