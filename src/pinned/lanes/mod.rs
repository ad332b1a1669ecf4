//! Where blocks wait for a device. These protocols know nothing of the pool.

mod inbox;
pub mod lane;
pub mod quarantine;
pub mod routes;
mod table;
