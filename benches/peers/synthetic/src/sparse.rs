//! Blocks of which only a small part is ever written. What counts is how much becomes resident.

use std::alloc::{Layout, alloc, handle_alloc_error};
use std::hint::black_box;
use std::mem::MaybeUninit;

use fastrand::Rng;

use crate::large::on_each_chunk;
use crate::{Checksum, KIB, MIB, Run};

const BUFFERS: usize = 1000;

/// A thousand buffers of 8 MiB get a few bytes each, as they are made.
pub fn untouched(_: &mut Run) -> Checksum {
    let buffer = |index: usize| {
        let mut buffer = Vec::with_capacity(8 * MIB);
        buffer.extend(index.to_le_bytes());
        buffer
    };
    let buffers = black_box(Vec::from_iter((0..BUFFERS).map(buffer)));
    buffers.iter().map(|buffer| usize::from(buffer[0])).collect()
}

/// The same, but the bytes are written once all the buffers have been made.
pub fn untouched_later(_: &mut Run) -> Checksum {
    let mut buffers = black_box(Vec::from_iter((0..BUFFERS).map(|_| Vec::with_capacity(8 * MIB))));
    for (index, buffer) in buffers.iter_mut().enumerate() {
        buffer.extend(index.to_le_bytes());
    }
    black_box(buffers).iter().map(|buffer| usize::from(buffer[0])).collect()
}

/// Five hundred zeroed arrays of 2 MB, each with one element set.
pub fn zeroed_arrays(_: &mut Run) -> Checksum {
    let mut rng = Rng::with_seed(0);
    let arrays = Vec::from_iter((0..500).map(|_| Scattered::new(2_000_000, 1, &mut rng)));
    arrays.iter().map(Scattered::read).collect()
}

/// A zeroed table of 2 GiB counts 2,000 events.
pub fn sparse_table(_: &mut Run) -> Checksum {
    Scattered::new(2048 * MIB, 2000, &mut Rng::with_seed(0)).read()
}

/// Ten thousand stacks of 64 KiB and two thousand of 256 KiB, of which the top 8 KiB are used.
pub fn fiber_stacks(_: &mut Run) -> Checksum {
    let stack = |index: usize| {
        let size = if index.is_multiple_of(6) { 256 * KIB } else { 64 * KIB };
        let mut stack = Box::<[u8]>::new_uninit_slice(size);
        stack[size - 8 * KIB..].fill(MaybeUninit::new(index as u8));
        stack
    };
    let stacks = black_box(Vec::from_iter((0..12_000).map(stack)));
    // SAFETY: the top of each stack was written.
    stacks
        .iter()
        .map(|stack| usize::from(unsafe { stack[stack.len() - 1].assume_init() }))
        .collect()
}

/// Four thousand blocks of 16 KiB aligned to 64 KiB, and five hundred of 4 KiB aligned to 2 MiB.
pub fn aligned_gaps(_: &mut Run) -> Checksum {
    let layouts = [(4000, 16 * KIB, 64 * KIB), (500, 4 * KIB, 2 * MIB)];
    let blocks = layouts.into_iter().flat_map(|(count, size, align)| {
        (0..count).map(move |index: usize| leak_aligned(size, align, index as u8))
    });
    black_box(Vec::from_iter(blocks)).iter().map(|block| usize::from(block[0])).collect()
}

/// A filled block that is smaller than its alignment, which no type can be. A peer that can't
/// align it aborts, and so drops out.
fn leak_aligned(size: usize, align: usize, tag: u8) -> &'static [u8] {
    let layout = Layout::from_size_align(size, align).unwrap();
    // SAFETY: the size is not zero, and the block is checked, filled and never freed.
    unsafe {
        let block = alloc(layout);
        if block.is_null() || !black_box(block).addr().is_multiple_of(align) {
            handle_alloc_error(layout);
        }
        block.write_bytes(tag, size);
        std::slice::from_raw_parts(block, size)
    }
}

/// Fills and frees 64 MiB on each thread, and then times 50 zeroed tables of that size in turn,
/// each with 16 entries set.
pub fn calloc_loop(run: &mut Run) -> Checksum {
    const SIZE: usize = 64 * MIB;
    let used = (0..run.total(1)).map(|_| vec![1_u8; SIZE]);
    drop(black_box(Vec::from_iter(used)));
    let rounds = run.share(50);
    run.on_each_thread(|rng| (0..rounds).map(|_| Scattered::new(SIZE, 16, rng).read()).collect())
}

/// A habit changes: 128 buffers of 8 MiB are filled, and the next 250 get four bytes each.
pub fn dense_then_thin(_: &mut Run) -> Checksum {
    let dense = black_box(Vec::from_iter((0..128).map(filled)));
    read_both(&dense, &scattered_buffers())
}

/// The other way round. Only the filling is timed.
pub fn thin_then_dense(run: &mut Run) -> Checksum {
    let thin = scattered_buffers();
    let dense = on_each_chunk(run, filled);
    run.note_huge_share();
    read_both(&dense, &thin)
}

fn filled(index: usize) -> Vec<u8> {
    vec![index as u8 + 1; 8 * MIB]
}

/// They are not zeroed, so the allocator is asked for just what [`filled`] asks for.
fn scattered_buffers() -> Vec<Vec<u8>> {
    let mut rng = Rng::with_seed(0);
    let buffer = |index: usize| {
        let mut buffer = Vec::with_capacity(8 * MIB);
        buffer.push(index as u8);
        let rest = buffer.spare_capacity_mut();
        for _ in 0..3 {
            rest[rng.usize(..rest.len())].write(1);
        }
        black_box(buffer)
    };
    (0..250).map(buffer).collect()
}

fn read_both(dense: &[Vec<u8>], thin: &[Vec<u8>]) -> Checksum {
    dense.iter().chain(thin).map(|buffer| usize::from(buffer[buffer.len() - 1])).collect()
}

/// A zeroed table with a few counts in it.
struct Scattered {
    table: Vec<u8>,
    places: Vec<usize>,
}

impl Scattered {
    fn new(size: usize, events: usize, rng: &mut Rng) -> Self {
        let mut table = black_box(vec![0; size]);
        let places = Vec::from_iter((0..events).map(|_| rng.usize(..size)));
        places.iter().for_each(|&place| table[place] += 1);
        Self { table: black_box(table), places }
    }

    fn read(&self) -> Checksum {
        self.places.iter().map(|&place| usize::from(self.table[place])).collect()
    }
}
