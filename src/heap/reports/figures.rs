//! The statistics of one process among many: a table, or a line of JSON in a file that they share.

use super::complaint::Complaint;
use crate::heap::census;
use crate::report::Stats;
use crate::report::json::{Members, Quoted};
use crate::report::table::{Cell, Row};
use crate::sys::buffer::Buffer;
use crate::sys::call::Errno;
use crate::sys::output::{self, Lossy, Path};
use crate::sys::stream::Stream;
use crate::sys::{clock, file, stderr, thread};
use core::fmt::Write;
use std::sync::OnceLock;

/// Set if the file is one of the program's descriptors. Opened anew, it would have an offset of its
/// own, and the program would write over the lines.
static STREAM: OnceLock<&Stream> = OnceLock::new();

/// The kernel's own account of the whole process, which takes too long to be part of `Stats`.
fn by_the_kernel() -> impl Iterator<Item = (&'static str, u64)> {
    let keys = ["Anonymous:", "AnonHugePages:", "Private_Hugetlb:"];
    let sizes = file::sizes(format_args!("/proc/thread-self/smaps_rollup"), keys);
    let [anonymous, huge, pooled] = sizes.unwrap_or_default();
    [("process_anonymous", anonymous), ("process_huge", huge)]
        .into_iter()
        .filter_map(move |(name, bytes)| Some((name, (bytes? + pooled.unwrap_or(0)) as u64)))
}

pub fn print(program: &[u8]) {
    let mut text = Buffer::new();
    _ = writeln!(text, "numaheap: {}, pid {}", Lossy(program), thread::process_id());
    _ = census::with_stats(|stats| writeln!(text, "{stats}"));
    by_the_kernel()
        .for_each(|(name, bytes)| _ = writeln!(text, "{}", Row(name, Cell::Bytes(bytes))));
    _ = stderr::stream().write(&text);
}

pub fn append(file: &[u8], program: &[u8], event: &str) {
    let line = census::with_stats(|stats| line(stats, program, event).whole());
    write(file, line.ok().flatten().as_deref().ok_or(Errno(libc::ENOMEM)));
}

fn line(stats: &Stats, program: &[u8], event: &str) -> Buffer<u8> {
    let (mut line, time) = (Buffer::new(), clock::wall());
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
    _ = writeln!(line, "{}}}", Members(stats));
    line
}

pub fn prepare(file: &[u8]) {
    static OTHER: OnceLock<Stream> = OnceLock::new();
    if let Some(number) = output::descriptor_named(file) {
        let other = || OTHER.get_or_init(|| Stream::new(number));
        STREAM.get_or_init(|| if number == 2 { stderr::stream() } else { other() }).keep();
    }
    check(file);
}

pub fn descriptor() -> Option<usize> {
    STREAM.get()?.descriptor()
}

/// Complains if the file can't be written.
pub fn check(file: &[u8]) {
    write(file, Ok(b""));
}

fn write(file: &[u8], line: Result<&[u8], Errno>) {
    static COMPLAINT: Complaint = Complaint::new();
    let result = line.and_then(|line| match STREAM.get() {
        Some(stream) => stream.write(line),
        None => Path::of(file)?.append(line),
    });
    COMPLAINT.check("NUMAHEAP_STATS: can't write", file, result);
}
