//! A loader that feeds a GPU: it reads a file straight into pinned buffers, and each is uploaded
//! while the next is read.
//!
//! `cargo run --release --features cuda --example gpu_loader -- FILE`

use numaheap::pinned::{Cuda, PinnedPool};
use std::error::Error;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

const BATCH: usize = 8 << 20;

/// Sends a file to GPU 0 batch by batch, and returns the number of bytes.
pub fn load(path: &Path) -> Result<u64, Box<dyn Error>> {
    let mut file = File::open(path).map_err(|error| format!("{}: {error}", path.display()))?;
    let size = file.metadata()?.len();

    let gpu = Cuda::new(0)?;
    let stream = gpu.context().new_stream()?;
    let mut input = stream.alloc_zeros::<u8>(BATCH)?;
    // The maximum is also the back-pressure: the reader gets at most three batches ahead.
    let pool = PinnedPool::builder().backend(gpu).max_size(3 * BATCH).build()?;
    let copies = pool.cuda_stream(&stream)?;

    for offset in (0..size).step_by(BATCH) {
        let len = (size - offset).min(BATCH as u64) as usize;
        let mut batch = pool.alloc_timeout(len, Duration::from_secs(30))?;
        file.read_exact(&mut batch)?;
        // Dropping the transfer does not wait. The buffer returns when the copy is done.
        drop(copies.upload_pinned(batch, &mut input.slice_mut(..len))?);
        // Launch the kernel that reads `input` here, on `stream`.
    }
    stream.synchronize()?;
    Ok(pool.stats().traffic.iter().map(|traffic| traffic.uploaded_bytes).sum())
}

fn main() -> ExitCode {
    let path = std::env::args_os().nth(1).ok_or("usage: gpu_loader FILE".into());
    match path.and_then(|path| load(path.as_ref())) {
        Ok(bytes) => println!("uploaded {bytes} bytes"),
        Err(error) => {
            eprintln!("{error}");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}
