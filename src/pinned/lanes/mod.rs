//! Where blocks wait for a device. These protocols know nothing of the pool.

pub mod closing;
pub mod inbox;
pub mod lane;
pub mod quarantine;
pub mod routes;
mod table;
