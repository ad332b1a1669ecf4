//! Copies to and from a device, straight or through a bounce buffer.

mod copies;
mod crew;
pub mod device;
mod pipeline;

pub use device::{DeviceRange, DeviceSource, DeviceTarget};
