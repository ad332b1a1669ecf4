//! One thread's figures.

/// The bytes that a thread has allocated and freed since it started. See [`thread_stats`](crate::thread_stats).
#[derive(Clone, Copy, PartialEq, Eq, Debug, Default)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct ThreadStats {
    /// The sizes of all the blocks that it has been given. A resized block counts anew.
    pub allocated: u64,
    /// The sizes of all those that it has freed or resized, whichever thread allocated them.
    pub freed: u64,
}
