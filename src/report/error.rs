use core::fmt;

/// Why memory could not be reserved, or a node not be used.
#[derive(Clone, PartialEq, Eq, Debug)]
#[non_exhaustive]
pub enum Error {
    /// The memory does not fit under the heap's own limit.
    #[non_exhaustive]
    OverLimit {
        /// The bytes asked for.
        requested: usize,
        /// The limit, in bytes.
        limit: usize,
    },
    /// RAM, the node, a cgroup or the address space has too little room.
    #[non_exhaustive]
    OutOfMemory {
        /// The bytes asked for.
        requested: usize,
    },
    /// The node does not exist, has no memory, or is closed to this process.
    #[non_exhaustive]
    NoSuchNode {
        /// The node asked for.
        node: u32,
        /// The nodes that could be used.
        available: Vec<u32>,
    },
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OverLimit { requested, limit } => {
                write!(
                    f,
                    "{requested} bytes do not fit under the heap's limit of {limit} (NUMAHEAP_LIMIT)"
                )
            }
            Self::OutOfMemory { requested } => {
                write!(f, "no room for {requested} bytes in RAM, the cgroup or the address space")
            }
            Self::NoSuchNode { node, available } => {
                write!(
                    f,
                    "node {node} does not exist or has no memory for this process; available nodes:"
                )?;
                available.iter().enumerate().try_for_each(|(index, node)| {
                    write!(f, "{} {node}", if index > 0 { "," } else { "" })
                })
            }
        }
    }
}

impl std::error::Error for Error {}
