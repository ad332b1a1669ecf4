//! The CUDA back end, and CUDA streams. None of this has run on hardware.
//!
//! | File | Job |
//! |---|---|
//! | `gate`, `driver` | What surrounds every call to the driver |
//! | `queue`, `backend` | A stream and a GPU as the pool's traits |
//! | `join`, `foreign` | Joining cudarc's streams, and other code's, to a pool |
//! | `slices`, `host_slice` | cudarc's device memory in our copies, and our buffers in cudarc's |

mod backend;
mod driver;
mod foreign;
mod gate;
mod host_slice;
mod join;
mod queue;
mod slices;

pub use backend::Cuda;
pub use foreign::ForeignStreams;
