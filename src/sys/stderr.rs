//! The heap's messages: one line each, in one write, so that threads and processes can't mix them.

use core::fmt::{self, Write};
use core::mem::MaybeUninit;
use std::sync::OnceLock;

use super::call::{keeping_errno, uninterrupted};
use super::file::Text;

/// Room for any of our messages, and below `PIPE_BUF`, up to which a write to a pipe is atomic.
const LONGEST: usize = 1024;

/// Ends a line that was too long.
const CUT: &str = "...\n";

/// The longest that one character becomes: `\u{9f}`.
const LONGEST_ESCAPE: usize = 6;

/// Writes `numaheap: `, the message and a newline to standard error.
///
/// Control characters are escaped, so users' text can neither add a line nor steer a terminal.
#[cold]
pub fn line(args: fmt::Arguments) {
    write(compose(args).as_str());
}

/// Ends the process over a block that is freed and is free already.
#[cold]
pub fn double_free(address: usize) -> ! {
    die(format_args!("double free of {address:#x}"))
}

/// Ends the process over an address that is to be freed and is no block's.
#[cold]
pub fn invalid_pointer(address: usize) -> ! {
    die(format_args!("invalid pointer: {address:#x} is free already, or was never allocated"))
}

fn die(args: fmt::Arguments) -> ! {
    let line = compose(args);
    // The helper has no standard error of its own, so it opens the main thread's.
    if write_to(libc::STDERR_FILENO as usize, line.as_str()).is_none() {
        let flags = (libc::O_WRONLY | libc::O_APPEND | libc::O_NOCTTY | libc::O_NONBLOCK) as usize;
        let path = c"/proc/self/fd/2".as_ptr().expose_provenance();
        // SAFETY: the kernel only reads the path.
        let opened =
            unsafe { uninterrupted(libc::SYS_openat, [libc::AT_FDCWD as usize, path, flags]) };
        opened.ok().and_then(|descriptor| write_to(descriptor, line.as_str()));
    }
    std::process::abort()
}

/// Writes the heap's own text to standard error as it is, in one piece.
#[cold]
pub fn text(text: &[u8]) {
    write(str::from_utf8(text).unwrap_or_default());
}

/// A copy of standard error's descriptor, and the file that it stands for.
static KEPT: OnceLock<(libc::c_int, FileId)> = OnceLock::new();

type FileId = (libc::dev_t, libc::ino_t);

/// Keeps standard error open for [`restore`]. GNU's tools close it before they exit.
pub fn keep() {
    /// Above the numbers that scripts name.
    const LOWEST: libc::c_int = 100;
    keeping_errno(|| {
        // SAFETY: the call touches no memory.
        let copy = unsafe { libc::fcntl(libc::STDERR_FILENO, libc::F_DUPFD_CLOEXEC, LOWEST) };
        if let Some(file) = file_id(copy) {
            _ = KEPT.set((copy, file));
        }
    });
}

/// Opens standard error again if the program has closed it, and has not reused the copy's number.
pub fn restore() {
    if let Some(&(copy, file)) = KEPT.get()
        && file_id(libc::STDERR_FILENO).is_none()
        && file_id(copy) == Some(file)
    {
        // SAFETY: the call touches no memory, and replaces no open descriptor.
        unsafe { libc::dup2(copy, libc::STDERR_FILENO) };
    }
}

fn file_id(descriptor: libc::c_int) -> Option<FileId> {
    let mut status = MaybeUninit::uninit();
    // SAFETY: the call fills `status` when it succeeds.
    let status = unsafe {
        (libc::fstat(descriptor, status.as_mut_ptr()) == 0).then(|| status.assume_init())
    };
    status.map(|status| (status.st_dev, status.st_ino))
}

fn write(text: &str) {
    write_to(libc::STDERR_FILENO as usize, text);
}

fn write_to(descriptor: usize, text: &str) -> Option<()> {
    let mut rest = text.as_bytes();
    while !rest.is_empty() {
        let arguments = [descriptor, rest.as_ptr().expose_provenance(), rest.len()];
        // SAFETY: the kernel only reads the `rest.len()` bytes of a live slice.
        let written = unsafe { uninterrupted(libc::SYS_write, arguments) }.ok()?;
        rest = rest.get(written..).filter(|_| written > 0)?;
    }
    Some(())
}

fn compose(args: fmt::Arguments) -> Text<LONGEST> {
    let mut line = Text::new();
    let whole = write!(Escaped(&mut line), "numaheap: {args}").is_ok();
    // `Escaped` has left room for either ending.
    let _ = line.write_str(if whole { "\n" } else { CUT });
    line
}

struct Escaped<'a>(&'a mut Text<LONGEST>);

impl Write for Escaped<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        text.chars().try_for_each(|character| {
            if self.0.room() < LONGEST_ESCAPE + CUT.len() {
                Err(fmt::Error)
            } else if character.is_control() {
                write!(self.0, "{}", character.escape_default())
            } else {
                self.0.write_char(character)
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_escaped_and_others_kept() {
        let line = compose(format_args!("got {}", "é\"a\nb\u{1b}[2J\u{9b}"));
        assert_eq!(line.as_str(), "numaheap: got é\"a\\nb\\u{1b}[2J\\u{9b}\n");
    }

    #[test]
    fn a_long_message_is_cut_and_stays_one_line() {
        for filler in ["x", "é", "\u{9f}", "\n"] {
            let line = compose(format_args!("{}", filler.repeat(LONGEST)));
            assert!(line.as_str().ends_with(CUT));
            assert_eq!(line.as_str().lines().count(), 1);
        }
    }
}
