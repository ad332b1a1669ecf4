//! A pool's counters.

use std::iter;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// A pool's figures at one moment. They agree exactly only while no other thread uses the pool.
#[derive(Clone, Default, PartialEq, Eq, Debug)]
#[non_exhaustive]
pub struct PoolStats {
    /// Bytes that are pinned: in use, pending or free.
    pub pinned: usize,
    /// Bytes that buffers and transfers hold, by capacity.
    pub in_use: usize,
    /// Bytes that wait for a device: released behind a stream, or dropped in a CUDA pool.
    pub pending: usize,
    /// Allocations served from memory that was pinned already.
    pub hits: u64,
    /// Allocations that had to pin memory.
    pub misses: u64,
    /// Allocations that waited at the maximum, whether or not they timed out.
    pub waits: u64,
    /// Streams that the pool keeps a record of.
    pub streams: usize,
    /// The copies between each node and each device, ordered by node and then by device.
    pub traffic: Vec<Traffic>,
}

/// The copies that were queued between one node and one device.
///
/// A staged copy counts once, however many chunks it took.
#[derive(Clone, Copy, Default, PartialEq, Eq, Debug)]
#[non_exhaustive]
pub struct Traffic {
    /// The node of the pinned memory.
    pub node: u32,
    /// The device of the stream.
    pub device: u32,
    /// Copies to the device.
    pub uploads: u64,
    /// The bytes of those.
    pub uploaded_bytes: u64,
    /// Copies from the device.
    pub downloads: u64,
    /// The bytes of those.
    pub downloaded_bytes: u64,
}

#[derive(Clone, Copy)]
pub enum Direction {
    Up,
    Down,
}

/// The counters behind [`Traffic`], in a list that only grows, and so needs no lock to read.
#[derive(Default)]
pub struct Ledger(OnceLock<Box<Account>>);

#[derive(Default)]
struct Account {
    node_and_device: (u32, u32),
    /// By direction.
    copies: [AtomicU64; 2],
    bytes: [AtomicU64; 2],
    rest: Ledger,
}

impl Ledger {
    pub fn add(&self, node_and_device: (u32, u32), direction: Direction, bytes: usize) {
        let open = || Box::new(Account { node_and_device, ..Account::default() });
        let account = self.0.get_or_init(open);
        if account.node_and_device != node_and_device {
            return account.rest.add(node_and_device, direction, bytes);
        }
        account.copies[direction as usize].fetch_add(1, Relaxed);
        account.bytes[direction as usize].fetch_add(bytes as u64, Relaxed);
    }

    pub fn read(&self) -> Vec<Traffic> {
        let accounts = iter::successors(self.0.get(), |account| account.rest.0.get());
        let mut all = Vec::from_iter(accounts.map(|account| {
            let (node, device) = account.node_and_device;
            let [[uploads, downloads], [uploaded_bytes, downloaded_bytes]] =
                [&account.copies, &account.bytes].map(|it| it.each_ref().map(|n| n.load(Relaxed)));
            Traffic { node, device, uploads, uploaded_bytes, downloads, downloaded_bytes }
        }));
        all.sort_by_key(|traffic| (traffic.node, traffic.device));
        all
    }
}
