//! A pool's GPU, or in a library without CUDA the lack of one.

#[cfg(feature = "cuda")]
pub use with_cuda::Gpu;
#[cfg(not(feature = "cuda"))]
pub use without_cuda::Gpu;

use crate::error::Failure;
use core::ffi::c_void;
use heap::pinned::{PinnedBuf, PinnedPool, PinnedStream, PoolBuilder};

#[cfg(feature = "cuda")]
mod with_cuda {
    use super::*;
    use heap::pinned::{Cuda, ForeignStreams};

    pub struct Gpu {
        streams: ForeignStreams,
        shares_addresses: bool,
    }

    impl Gpu {
        pub fn build(builder: PoolBuilder, number: usize) -> Result<(PinnedPool, Self), Failure> {
            let gpu = Cuda::new(number)?;
            let pool = builder.backend(gpu.clone()).build()?;
            let streams = ForeignStreams::new(&pool, &gpu)?;
            Ok((pool, Self { streams, shares_addresses: gpu.shares_addresses() }))
        }

        pub fn shares_addresses(&self) -> bool {
            self.shares_addresses
        }

        /// # Safety
        /// `stream` is valid while the result lives.
        pub unsafe fn join(&self, stream: *mut c_void) -> Result<PinnedStream, Failure> {
            // SAFETY: as the caller promises.
            Ok(unsafe { self.streams.join(stream.cast()) }?)
        }

        /// # Safety
        /// `stream` is valid.
        pub unsafe fn release(
            &self,
            buffer: PinnedBuf,
            stream: *mut c_void,
        ) -> Result<(), Failure> {
            // SAFETY: as the caller promises.
            Ok(unsafe { self.streams.release(buffer, stream.cast()) }?)
        }
    }
}

#[cfg(not(feature = "cuda"))]
mod without_cuda {
    use super::*;

    pub enum Gpu {}

    impl Gpu {
        pub fn build(_: PoolBuilder, _: usize) -> Result<(PinnedPool, Self), Failure> {
            Err(Failure::new(libc::ENODEV, "this library was built without its `cuda` feature"))
        }

        pub fn shares_addresses(&self) -> bool {
            match *self {}
        }

        pub unsafe fn join(&self, _: *mut c_void) -> Result<PinnedStream, Failure> {
            match *self {}
        }

        pub unsafe fn release(&self, _: PinnedBuf, _: *mut c_void) -> Result<(), Failure> {
            match *self {}
        }
    }
}
