//! Writing the files that the user has asked for.
//!
//! Each is opened for one write and closed again. So the program has no descriptor of ours to trip
//! over, the helper needs none of the program's, and a file can be moved away at any time.

use super::buffer::Buffer;
use super::call::{Errno, raw, uninterrupted};
use super::stream::write_all;
use core::ffi::CStr;
use core::fmt::{self, Write};

const HERE: usize = libc::AT_FDCWD as usize;

/// Bytes that need not be UTF-8, shown as text on one line.
pub struct Lossy<'a>(pub &'a [u8]);

impl<'a> Lossy<'a> {
    pub fn chars(&self) -> impl Iterator<Item = char> + use<'a> {
        self.0.utf8_chunks().flat_map(|chunk| {
            let invalid = chunk.invalid().first().map(|_| char::REPLACEMENT_CHARACTER);
            chunk.valid().chars().chain(invalid)
        })
    }
}

impl fmt::Display for Lossy<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.chars().try_for_each(|character| match character.is_control() {
            true => write!(out, "{}", character.escape_default()),
            false => out.write_char(character),
        })
    }
}

/// The C library's texts are out of the helper's reach.
impl fmt::Display for Errno {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self.0 {
            libc::ENOENT | libc::ENOTDIR => "its folder does not exist",
            libc::EACCES | libc::EPERM | libc::EROFS => "writing there is not allowed",
            libc::EISDIR => "it is a folder",
            libc::ENOSPC | libc::EDQUOT => "the disk is full",
            libc::ENAMETOOLONG => "the name is too long",
            libc::EBADF | libc::EPIPE => "it is closed",
            libc::EFBIG => "it is too large",
            libc::ENOMEM => "there is no memory",
            code => return write!(out, "error {code}"),
        })
    }
}

/// The last part of the path that the program was started by.
pub fn program_name() -> &'static [u8] {
    // SAFETY: the kernel has put a C string there, at the top of the first stack.
    let path = unsafe {
        let path =
            super::memory::pointer::<libc::c_char>(libc::getauxval(libc::AT_EXECFN) as usize);
        if path.is_null() { &[] } else { CStr::from_ptr(path).to_bytes() }
    };
    path.rsplit(|&byte| byte == b'/').next().unwrap_or_default()
}

/// A lasting copy of `path` that means the same after the program has changed its folder.
pub fn absolute(path: &str) -> Option<&'static [u8]> {
    let mut whole = Buffer::new();
    if !path.starts_with('/') {
        let mut folder = Buffer::new();
        folder.extend(&[0_u8; libc::PATH_MAX as usize]);
        let arguments = [folder.as_mut_ptr().expose_provenance(), folder.len()];
        // SAFETY: the kernel writes at most that many bytes, the last of them a zero.
        let len = unsafe { raw(libc::SYS_getcwd, arguments) }.ok()?;
        whole.extend(folder.get(..len.checked_sub(1)?)?);
        whole.push(b'/');
    }
    whole.extend(path.as_bytes());
    whole.whole().map(Buffer::leak)
}

/// The descriptor that a path such as `/dev/stderr` stands for.
pub fn descriptor_named(path: &[u8]) -> Option<usize> {
    match str::from_utf8(path).ok()? {
        "/dev/stdout" => Some(1),
        "/dev/stderr" => Some(2),
        path => path.strip_prefix("/dev/fd/").or(path.strip_prefix("/proc/self/fd/"))?.parse().ok(),
    }
}

/// A path as the kernel takes it.
pub struct Path(Buffer<u8>);

impl Path {
    pub fn new(start: &[u8], rest: fmt::Arguments) -> Result<Self, Errno> {
        let mut bytes = Buffer::new();
        bytes.extend(start);
        _ = write!(bytes, "{rest}\0");
        bytes.whole().map(Self).ok_or(Errno(libc::ENOMEM))
    }

    pub fn of(bytes: &[u8]) -> Result<Self, Errno> {
        Self::new(bytes, format_args!(""))
    }

    fn address(&self) -> usize {
        self.0.as_ptr().expose_provenance()
    }

    /// Adds to the file in one write, which other processes that append can't come between.
    pub fn append(&self, bytes: &[u8]) -> Result<(), Errno> {
        self.write_with(libc::O_APPEND, bytes)
    }

    /// Makes `bytes` all of the file.
    #[cfg(feature = "internal-capi")]
    pub fn write(&self, bytes: &[u8]) -> Result<(), Errno> {
        self.write_with(libc::O_TRUNC, bytes)
    }

    /// Writes the file so that a reader finds the old one or the new, even if the process is killed
    /// meanwhile. Only one thread at a time may replace a file.
    pub fn replace(&self, bytes: &[u8]) -> Result<(), Errno> {
        let draft = Self::new(&self.0[..self.0.len() - 1], format_args!("~"))?;
        let arguments = [HERE, draft.address(), HERE, self.address()];
        // SAFETY: the kernel only reads the paths.
        let rename = |()| unsafe { raw(libc::SYS_renameat2, arguments) }.map(drop);
        draft.remove();
        draft.create(bytes).and_then(rename).inspect_err(|_| draft.remove())
    }

    /// Makes a new file. It fails if anything has the name, and so follows no link.
    pub fn create(&self, bytes: &[u8]) -> Result<(), Errno> {
        self.write_with(libc::O_EXCL, bytes)
    }

    pub fn remove(&self) {
        // SAFETY: the kernel only reads the path.
        _ = unsafe { raw(libc::SYS_unlinkat, [HERE, self.address()]) };
    }

    fn write_with(&self, mode: libc::c_int, bytes: &[u8]) -> Result<(), Errno> {
        // Without `O_NONBLOCK`, a named pipe that nobody reads would stop the program.
        let flags =
            libc::O_WRONLY | libc::O_CREAT | libc::O_CLOEXEC | libc::O_NOCTTY | libc::O_NONBLOCK;
        let arguments = [HERE, self.address(), (flags | mode) as usize, 0o666];
        // SAFETY: the kernel only reads the path, and the descriptor is ours to close.
        unsafe {
            let file = uninterrupted(libc::SYS_openat, arguments)?;
            let result = write_all(file, bytes);
            _ = raw(libc::SYS_close, [file]);
            result
        }
    }

    /// Makes the folder, unless it is there.
    pub fn make_folder(&self) -> Result<(), Errno> {
        // SAFETY: the kernel only reads the path.
        match unsafe { raw(libc::SYS_mkdirat, [HERE, self.address(), 0o777]) } {
            Ok(_) | Err(Errno(libc::EEXIST)) => Ok(()),
            Err(errno) => Err(errno),
        }
    }

    /// A number that changes whenever the file is touched, if there is one.
    pub fn touched_at(&self) -> Option<u64> {
        const STATX_MTIME: usize = 0x40;
        /// Where `struct statx` has that time's seconds, in words. The nanoseconds follow.
        const MTIME: usize = 14;
        let mut status = [0_u64; 32];
        let arguments =
            [HERE, self.address(), 0, STATX_MTIME, status.as_mut_ptr().expose_provenance()];
        // SAFETY: the kernel reads the path, and writes one `struct statx`, which has this size.
        unsafe { raw(libc::SYS_statx, arguments) }.ok()?;
        Some(status[MTIME].rotate_left(32) ^ status[MTIME + 1])
    }
}
