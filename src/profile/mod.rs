//! Heap profiles: which code allocated the memory that is live now.
//!
//! With this feature the heap samples blocks from the start of the program, one in every 2 MiB
//! allocated, and keeps the stack of each until it is freed. [`write()`] writes them for pprof.
//!
//! ```no_run
//! #[global_allocator]
//! static HEAP: numaheap::NumaHeap = numaheap::NumaHeap::new();
//!
//! fn main() -> std::io::Result<()> {
//!     let buffer = vec![1_u8; 8 << 20];
//!     numaheap::profile::write(std::fs::File::create("heap.pb.gz")?)?;
//! #   drop(buffer);
//!     Ok(())
//! }
//! ```
//!
//! `go tool pprof -top heap.pb.gz` then lists the functions by the bytes that they hold.
//!
//! `NUMAHEAP_PROFILE` needs neither the feature nor a call, but its profiles have no lines.

#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
mod pprof;
#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
mod symbols;

use crate::heap::sampler;
#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
use crate::{heap::sites::Moment, process::budget};
use std::io::{self, Write};

/// Samples one block in every `bytes` allocated from now on, where the default is 2 MiB.
///
/// A shorter interval shows smaller things and costs more. At 1, or 0, every block is sampled.
/// `usize::MAX` in effect stops sampling. Samples that were taken before keep their weight, and a
/// thread notices the change within 1,024 blocks of each size.
pub fn set_interval(bytes: usize) {
    sampler::set_interval(bytes);
}

/// Writes a profile of the live blocks in pprof's format, gzipped, with the functions' names in it.
///
/// Other threads go on meanwhile. The first call reads the program's symbols, and keeps them. Under
/// a `limit`, what the call takes does not count against it, and the symbols are not kept.
///
/// # Errors
/// Those of `out`, and [`io::ErrorKind::Unsupported`] on anything but 64-bit Linux.
pub fn write(mut out: impl Write) -> io::Result<()> {
    write_to(&mut out)
}

/// The libraries that read symbols and compress abort if they are refused memory.
#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
fn write_to(out: &mut dyn Write) -> io::Result<()> {
    let written = budget::overdraw(|| {
        let pause = sampler::Pause::new();
        let sites = sampler::sites(Moment::Now).ok_or(io::ErrorKind::OutOfMemory)?;
        let profile = pprof::encode(&sites, sampler::interval());
        if budget::limit().is_some() {
            symbols::forget();
        }
        drop(pause);
        out.write_all(&profile?)?;
        out.flush()
    });
    if budget::excess() > 0 {
        crate::trim();
    }
    written
}

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
fn write_to(_: &mut dyn Write) -> io::Result<()> {
    Err(io::Error::new(io::ErrorKind::Unsupported, "heap profiles need 64-bit Linux"))
}
