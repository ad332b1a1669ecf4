//! Takes the place of `linux` on systems other than Linux, where no pool can be built.

use crate::pinned::error::{Error, bail};
use std::ops::Range;

pub fn prepare() -> Result<(), Error> {
    bail!(Unsupported, "the pinned pool needs Linux; use ordinary memory on this system")
}

pub fn check_node(_: u32) -> Result<(), Error> {
    prepare()
}

pub fn generation() -> u32 {
    0
}

pub fn page_size() -> usize {
    4096
}

pub fn upkeep() -> Option<std::time::Duration> {
    None
}

pub fn count_pinned(_: isize) {}

pub fn is_short() -> bool {
    false
}

pub fn is_deserted(_: usize) -> bool {
    false
}

pub fn lock_limit() -> usize {
    0
}

pub fn without_signals<R>(spawn: impl FnOnce() -> R) -> R {
    spawn()
}

pub fn memory_limit(_: Option<u32>) -> usize {
    usize::MAX
}

pub struct Sources;

impl Sources {
    pub fn new(_: Option<u32>, _: Option<u32>) -> Self {
        Self
    }
}

#[cfg(feature = "cuda")]
pub fn node_of_pci_device(_: &str) -> Option<u32> {
    None
}

#[cfg(feature = "cuda")]
pub fn at_exit(_: extern "C" fn()) {}

#[cfg(feature = "cuda")]
pub unsafe fn can_load(_: &std::ffi::CStr) -> bool {
    false
}

/// There is no such value.
pub struct Mapping(std::convert::Infallible);

impl Mapping {
    pub fn new(
        _: usize,
        _: &Sources,
        _: impl Fn(&mut Self) -> Result<(), Error>,
    ) -> Result<(Self, u32), Error> {
        bail!(Unsupported, "the pinned pool needs Linux")
    }

    #[cfg(feature = "cuda")]
    pub fn page() -> Result<Self, Error> {
        bail!(Unsupported, "the pinned pool needs Linux")
    }

    pub fn range(&self) -> Range<usize> {
        match self.0 {}
    }

    pub unsafe fn hide_from_children(&self) -> Result<(), Error> {
        match self.0 {}
    }

    pub fn prefault(&mut self, _: usize) {}

    pub fn lock(&self) -> Result<(), Error> {
        match self.0 {}
    }

    pub unsafe fn unlock(&self, _: Range<usize>) -> Result<(), Error> {
        match self.0 {}
    }
}
