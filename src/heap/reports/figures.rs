//! The statistics of one process among many: a table, or a line of JSON in a file that they share.

use crate::heap::census;
use crate::report::json::{Members, Quoted};
use crate::report::table::{Cell, Row};
use crate::sys::buffer::Buffer;
use crate::sys::call::Errno;
use crate::sys::output::{Lossy, Path};
use crate::sys::{clock, file, stderr, thread};
use core::fmt::Write;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// The kernel's own account of the whole process, which takes too long to be part of `Stats`.
fn by_the_kernel() -> impl Iterator<Item = (&'static str, u64)> {
    let keys = ["Anonymous:", "AnonHugePages:", "Private_Hugetlb:"];
    let sizes = file::sizes(format_args!("/proc/thread-self/smaps_rollup"), keys);
    let [anonymous, huge, pooled] = sizes.unwrap_or_default();
    [("process_anonymous", anonymous), ("process_huge", huge)]
        .into_iter()
        .filter_map(move |(name, bytes)| Some((name, (bytes? + pooled.unwrap_or(0)) as u64)))
}

/// Not inlined, so that a program without reports needs no stack for the figures at its exit.
#[inline(never)]
pub fn print(program: &[u8]) {
    let mut text = Buffer::new();
    _ = writeln!(
        text,
        "numaheap: {}, pid {}\n{}",
        Lossy(program),
        thread::process_id(),
        census::stats()
    );
    by_the_kernel()
        .for_each(|(name, bytes)| _ = writeln!(text, "{}", Row(name, Cell::Bytes(bytes))));
    stderr::text(&text);
}

#[inline(never)]
pub fn append(file: &[u8], program: &[u8], event: &str) -> Result<(), Errno> {
    let (mut line, time, stats) = (Buffer::new(), clock::wall(), census::stats());
    _ = write!(
        line,
        r#"{{"time":{}.{:03},"event":"{event}""#,
        time.as_secs(),
        time.subsec_millis()
    );
    _ = write!(line, r#","program":{},"pid":{}"#, Quoted(program), thread::process_id());
    for (name, share) in
        [("without_fault", stats.share_without_fault()), ("huge", stats.share_in_huge_pages())]
    {
        _ = write!(line, r#","{name}_share":{:.4}"#, share.unwrap_or(0.0));
    }
    by_the_kernel().for_each(|(name, bytes)| _ = write!(line, r#","{name}":{bytes}"#));
    _ = writeln!(line, "{}}}", Members(&stats));
    Path::of(file)?.append(&line.whole().ok_or(Errno(libc::ENOMEM))?)
}

pub fn prepare(file: &[u8]) {
    _ = Path::of(file).and_then(|path| path.append(b"")).map_err(|errno| complain(file, errno));
}

pub fn finish(file: &[u8], program: &[u8]) {
    _ = append(file, program, "exit").map_err(|errno| complain(file, errno));
}

fn complain(file: &[u8], errno: Errno) {
    static HAS_COMPLAINED: AtomicBool = AtomicBool::new(false);
    if !HAS_COMPLAINED.swap(true, Relaxed) {
        stderr::line(format_args!("NUMAHEAP_STATS: can't write \"{}\": {errno}", Lossy(file)));
    }
}
