//! Reads a file with io_uring into registered buffers from a pinned pool. It needs no GPU.
//!
//! `cargo run --release --features pinned --example io_uring -- FILE`
//!
//! Why not register buffers from the heap? The kernel charges all of a huge page against `ulimit -l`
//! when any part of it is registered, so four small buffers in four huge pages use up the usual
//! 8 MiB. A pool's buffers lie side by side in regions, which are registered once and used in full.

use io_uring::{IoUring, opcode, types};
use numaheap::pinned::{PinnedBuf, PinnedPool};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::ExitCode;

const PIECE: usize = 256 << 10;
const DEPTH: usize = 8;

/// Passes a file to `consume` in order, piece by piece.
fn read(path: &Path, mut consume: impl FnMut(PinnedBuf)) -> io::Result<()> {
    let file = File::open(path)?;
    let size = file.metadata()?.len();
    let pool = PinnedPool::builder().max_size(DEPTH * PIECE).build()?;
    pool.reserve(DEPTH * PIECE)?;
    // Made before the ring, and so dropped after it.
    let regions = pool.regions()?;
    let mut ring = IoUring::new(DEPTH as u32)?;
    let vector = |it: std::ptr::NonNull<[u8]>| libc::iovec {
        iov_base: it.as_ptr().cast(),
        iov_len: it.len(),
    };
    // SAFETY: `regions` keeps the memory for as long as the ring.
    unsafe { ring.submitter().register_buffers(&Vec::from_iter(regions.iter().map(vector))) }?;

    for start in (0..size).step_by(DEPTH * PIECE) {
        let offsets = (start..size).step_by(PIECE).take(DEPTH);
        let take =
            |offset: u64| Ok((offset, pool.alloc((size - offset).min(PIECE as u64) as usize)?));
        let mut pieces = offsets.map(take).collect::<io::Result<Vec<_>>>()?;
        for (number, (offset, piece)) in pieces.iter_mut().enumerate() {
            let region = regions.index_of(piece).expect("the pool's maximum was reserved") as u16;
            let (to, len) = (piece.as_mut_ptr(), piece.len() as u32);
            let read = opcode::ReadFixed::new(types::Fd(file.as_raw_fd()), to, len, region);
            // SAFETY: the piece is left alone until its read has completed, or is leaked.
            unsafe {
                ring.submission().push(&read.offset(*offset).build().user_data(number as u64))
            }
            .expect("the ring has room for a round");
        }
        while ring.completion().len() < pieces.len() {
            match ring.submit_and_wait(pieces.len()) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => {
                    std::mem::forget(pieces);
                    return Err(error);
                }
                _ => {}
            }
        }
        for done in ring.completion() {
            match usize::try_from(done.result()) {
                Ok(len) if len == pieces[done.user_data() as usize].1.len() => {}
                Ok(_) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Err(_) => return Err(io::Error::from_raw_os_error(-done.result())),
            }
        }
        pieces.into_iter().for_each(|(_, piece)| consume(piece));
    }
    Ok(())
}

fn main() -> ExitCode {
    let Some(path) = std::env::args_os().nth(1) else {
        eprintln!("usage: io_uring FILE");
        return ExitCode::from(2);
    };
    let (mut bytes, mut lines) = (0, 0);
    let count = |piece: PinnedBuf| {
        bytes += piece.len();
        lines += piece.iter().filter(|&&byte| byte == b'\n').count();
    };
    if let Err(error) = read(path.as_ref(), count) {
        eprintln!("{}: {error}", path.display());
        return ExitCode::FAILURE;
    }
    println!("{bytes} bytes, {lines} lines");
    ExitCode::SUCCESS
}

#[test]
fn a_file_arrives_whole() {
    use std::io::Write;
    if let Err(error) = IoUring::new(1) {
        return writeln!(io::stderr(), "SKIPPED: io_uring is refused here: {error}").unwrap();
    }
    let mut expected = vec![0; 2 * DEPTH * PIECE + 5000];
    fastrand::Rng::with_seed(1).fill(&mut expected);
    let path = std::env::temp_dir().join(format!("numaheap-io_uring-{}", std::process::id()));
    std::fs::write(&path, &expected).unwrap();
    let mut arrived = Vec::new();
    let result = read(&path, |piece| arrived.extend_from_slice(&piece));
    std::fs::remove_file(path).unwrap();
    result.unwrap();
    assert!(arrived == expected);
}
