//! Buffers of a mebibyte and more.

use std::hint::black_box;
use std::mem::{self, MaybeUninit};
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{ptr, slice};

use fastrand::Rng;

use crate::block::{Block, PAGE, churn, table};
use crate::run::{faults, in_parallel};
use crate::sharing::pipelines;
use crate::{Checksum, KIB, MIB, Run};

const CHUNK: usize = 8 * MIB;
const CHUNKS: usize = 128;

type Chunk<'a> = &'a mut [MaybeUninit<u8>];

/// The threads allocate 128 chunks of 8 MiB between them, fill them and keep them.
pub fn chunks(run: &mut Run) -> Checksum {
    fill_chunks(run, fresh_chunk)
}

fn fresh_chunk(_index: usize) -> Chunk<'static> {
    Box::leak(Box::new_uninit_slice(CHUNK))
}

/// The same, after the allocator was asked to prefault the gigabyte.
pub fn chunks_reserved(run: &mut Run) -> Checksum {
    run.reserve.expect("only numaheap can reserve")(CHUNKS * CHUNK);
    chunks(run)
}

/// The same filling with no allocator, of huge pages that are already resident.
pub fn chunks_floor(run: &mut Run) -> Checksum {
    let chunk = resident_chunks(run);
    fill_chunks(run, chunk)
}

/// The same, but each thread computes for 3 ms before each chunk. Only the time that it spends on
/// allocating and filling counts.
pub fn paced(run: &mut Run) -> Checksum {
    fill_paced(run, fresh_chunk)
}

/// That with no allocator.
pub fn paced_floor(run: &mut Run) -> Checksum {
    let chunk = resident_chunks(run);
    fill_paced(run, chunk)
}

/// The main thread takes all 128 chunks first, and then the threads fill them.
pub fn taken_first(run: &mut Run) -> Checksum {
    let threads = run.threads;
    let chunks = run.timed(|| {
        let mut chunks = black_box(Vec::from_iter((0..CHUNKS).map(fresh_chunk)));
        let fill = |share: &mut [Chunk]| share.iter_mut().for_each(|c| c.fill(MaybeUninit::new(1)));
        in_parallel::<_, _, ()>(chunks.chunks_mut(CHUNKS.div_ceil(threads)), fill);
        chunks
    });
    run.note_huge_share();
    read_back(chunks.iter())
}

/// Gives out each chunk of a gigabyte of resident huge pages, once.
fn resident_chunks(run: &mut Run) -> impl Fn(usize) -> Chunk<'static> + Sync + use<> {
    // One chunk more, so that the first can be aligned to any huge page up to its own size.
    let len = (CHUNKS + 1) * CHUNK;
    let access = libc::PROT_READ | libc::PROT_WRITE;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: the mapping is new, and the advice leaves its contents alone.
    let base = unsafe {
        let base = libc::mmap(ptr::null_mut(), len, access, flags, -1, 0);
        assert_ne!(base, libc::MAP_FAILED, "no room for the floor's gigabyte");
        libc::madvise(base, len, libc::MADV_HUGEPAGE);
        base.expose_provenance().next_multiple_of(CHUNK)
    };
    let chunk = move |index: usize| -> Chunk<'static> {
        let start = ptr::with_exposed_provenance_mut(base + index * CHUNK);
        // SAFETY: the chunk lies in the mapping, which stays. Each pass takes an index once, and
        // the slices of the first pass are dead before the second begins.
        unsafe { slice::from_raw_parts_mut(start, CHUNK) }
    };
    // This pass makes the pages resident. The caller's replaces its figures.
    fill_chunks(run, chunk);
    chunk
}

fn fill_paced(run: &mut Run, get: impl Fn(usize) -> Chunk<'static> + Sync) -> Checksum {
    let spent = Mutex::new((Duration::ZERO, 0));
    let fill = |index: usize| {
        let computing = Instant::now();
        while computing.elapsed() < Duration::from_millis(3) {}
        let (before, start) = (faults(libc::RUSAGE_THREAD), Instant::now());
        let chunk = black_box(get(index));
        chunk.fill(MaybeUninit::new(index as u8 + 1));
        let (time, faults) = (start.elapsed(), faults(libc::RUSAGE_THREAD) - before);
        let mut spent = spent.lock().unwrap();
        *spent = (spent.0 + time, spent.1 + faults);
        chunk
    };
    let filled = on_each_chunk(run, fill);
    let (time, faults) = spent.into_inner().unwrap();
    run.note("seconds", time.as_secs_f64() / run.threads as f64);
    run.note("worker_faults", faults as f64);
    read_back(filled.iter())
}

fn fill_chunks(run: &mut Run, get: impl Fn(usize) -> Chunk<'static> + Sync) -> Checksum {
    let fill = |index: usize| {
        let chunk = get(index);
        let before = faults(libc::RUSAGE_THREAD);
        chunk.fill(MaybeUninit::new(index as u8 + 1));
        (black_box(chunk), faults(libc::RUSAGE_THREAD) - before)
    };
    let filled = on_each_chunk(run, fill);
    let faults: usize = filled.iter().map(|(_, faults)| faults).sum();
    run.note("fill_faults", faults as f64);
    read_back(filled.iter().map(|(chunk, _)| chunk))
}

/// Times `work` on every chunk's index, shared out among the threads.
pub fn on_each_chunk<T: Send>(run: &mut Run, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let threads = run.threads;
    let share = |first: usize| Vec::from_iter((first..CHUNKS).step_by(threads).map(&work));
    let shares: Vec<Vec<T>> = run.timed(|| in_parallel(0..threads, share));
    shares.into_iter().flatten().collect()
}

fn read_back<'a>(chunks: impl Iterator<Item = &'a Chunk<'static>>) -> Checksum {
    let bytes = chunks.flat_map(|chunk| chunk.iter().step_by(16 * PAGE));
    // SAFETY: every byte was filled.
    let read = |byte: &MaybeUninit<u8>| usize::from(unsafe { byte.assume_init() });
    bytes.map(read).collect()
}

/// Allocates 8 MiB, writes its first word and frees it.
pub fn chunk_reuse(run: &mut Run) -> Checksum {
    run.per_operation(|index| {
        let mut chunk = Vec::with_capacity(CHUNK / mem::size_of::<usize>());
        chunk.push(index);
        black_box(chunk.as_mut_ptr());
        chunk[0]
    })
}

/// Producers grow vectors to 4-8 MiB a record at a time; consumers read and drop them.
pub fn growing(run: &mut Run) -> Checksum {
    let produce = |rng: &mut Rng| {
        let record = [rng.u8(..); 1000];
        let len = rng.usize(4 * MIB..8 * MIB - record.len());
        let mut vector = Vec::new();
        while vector.len() < len {
            vector.extend_from_slice(black_box(&record));
        }
        vector
    };
    let consume = |vector: Vec<u8>| vector.iter().step_by(PAGE).map(|&b| usize::from(b)).sum();
    pipelines(run, 500, 4, produce, consume)
}

/// The threads share 64 buffers, and grow theirs in turn to 8 MiB, by exactly 64 KiB at a time.
pub fn regrow(run: &mut Run) -> Checksum {
    const STEP: usize = 64 * KIB;
    let count = 64_usize.div_ceil(run.threads);
    run.on_each_thread(|rng| {
        let mut buffers = vec![Vec::new(); count];
        for size in (STEP..=CHUNK).step_by(STEP) {
            for buffer in &mut buffers {
                buffer.reserve_exact(STEP);
                buffer.resize(size, rng.u8(..));
            }
        }
        buffers
            .iter()
            .flat_map(|buffer| buffer.iter().step_by(STEP))
            .map(|&b| usize::from(b))
            .collect()
    })
}

/// Buffers of 1-48 MiB are replaced at random, and each page of each is written.
pub fn buffers(run: &mut Run) -> Checksum {
    let (live, count) = (run.share(12), run.share(400));
    let make = |rng: &mut Rng| Block::new(rng.usize(MIB..=48 * MIB), rng.u8(..));
    run.on_each_thread(|rng| churn(&mut table(live, rng, make), count, rng, make))
}
