//! Writing to descriptors that are the program's, without harm to it.
//!
//! A program may close standard error and get its number back for a file of data, so a number counts
//! only while it stands for the file that it did at first. Nor may our write raise a signal.

use super::call::{Errno, raw, uninterrupted};
use core::mem::MaybeUninit;
use std::sync::OnceLock;

/// A descriptor that the process was started with.
pub struct Stream {
    number: usize,
    file: Option<Identity>,
    copy: OnceLock<usize>,
}

impl Stream {
    pub fn new(number: usize) -> Self {
        Self { number, file: Identity::of(number), copy: OnceLock::new() }
    }

    /// Keeps the file open under another number. GNU's tools close theirs before they exit.
    pub fn keep(&self) {
        /// Above the numbers that scripts name.
        const LOWEST: usize = 100;
        let arguments = [self.number, libc::F_DUPFD_CLOEXEC as usize, LOWEST];
        if self.copy.get().is_none() && Identity::of(self.number) == self.file {
            // SAFETY: the call touches no memory.
            _ = unsafe { raw(libc::SYS_fcntl, arguments) }.map(|copy| self.copy.set(copy));
        }
    }

    /// Where the calling thread finds the stream now. A standard one may have been redirected to a
    /// terminal or a pipe, but any other new file or socket could hold the program's data.
    pub fn descriptor(&self) -> Option<usize> {
        let is_right = |number: usize, now: Identity| {
            Some(now) == self.file
                || (number <= 2 && matches!(now.kind, libc::S_IFCHR | libc::S_IFIFO))
        };
        let mut numbers = [self.number].into_iter().chain(self.copy.get().copied());
        numbers.find(|&number| Identity::of(number).is_some_and(|now| is_right(number, now)))
    }

    pub fn write(&self, bytes: &[u8]) -> Result<(), Errno> {
        write_all(self.descriptor().ok_or(Errno(libc::EBADF))?, bytes)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Identity {
    device: libc::dev_t,
    inode: libc::ino_t,
    kind: libc::mode_t,
}

impl Identity {
    fn of(descriptor: usize) -> Option<Self> {
        let mut status = MaybeUninit::<libc::stat>::zeroed();
        // SAFETY: the call writes one `stat`, which is all numbers. Only on these two is the kernel's
        // known to be the C library's.
        let status = unsafe {
            #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
            raw(libc::SYS_fstat, [descriptor, status.as_mut_ptr().expose_provenance()]).ok()?;
            #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
            super::call::keeping_errno(|| libc::fstat(descriptor as _, status.as_mut_ptr()) == 0)
                .then_some(())?;
            status.assume_init()
        };
        let kind = status.st_mode & libc::S_IFMT;
        Some(Self { device: status.st_dev, inode: status.st_ino, kind })
    }
}

/// A pipe without a reader, or a file at `ulimit -f`, gives an error and no signal.
pub fn write_all(descriptor: usize, mut bytes: &[u8]) -> Result<(), Errno> {
    const PIPE: u64 = 1 << (libc::SIGPIPE - 1);
    const TOO_LARGE: u64 = 1 << (libc::SIGXFSZ - 1);
    let address = |mask: &mut u64| core::ptr::from_mut(mask).expose_provenance();
    let (mut both, mut before, mut pending, mut result) = (PIPE | TOO_LARGE, 0, 0, Ok(()));
    // SAFETY: the kernel reads the bytes and the time, and reads or writes masks of this size.
    unsafe {
        let block = [libc::SIG_BLOCK as usize, address(&mut both), address(&mut before), 8];
        let is_blocked = raw(libc::SYS_rt_sigprocmask, block).is_ok();
        if before & both != 0 {
            _ = raw(libc::SYS_rt_sigpending, [address(&mut pending), 8]);
        }
        while result.is_ok() && !bytes.is_empty() {
            let arguments = [descriptor, bytes.as_ptr().expose_provenance(), bytes.len()];
            result = uninterrupted(libc::SYS_write, arguments).and_then(|written| {
                bytes = bytes.get(written..).filter(|_| written > 0).ok_or(Errno(libc::EIO))?;
                Ok(())
            });
        }
        // One that was pending before is the program's own.
        let mut raised = match result {
            Err(Errno(libc::EPIPE)) => PIPE & !pending,
            Err(Errno(libc::EFBIG)) => TOO_LARGE & !pending,
            _ => 0,
        };
        if raised != 0 {
            let no_time = [0_u64; 2];
            let arguments = [address(&mut raised), 0, no_time.as_ptr().expose_provenance(), 8];
            _ = raw(libc::SYS_rt_sigtimedwait, arguments);
        }
        if is_blocked {
            let restore = [libc::SIG_SETMASK as usize, address(&mut before), 0, 8];
            _ = raw(libc::SYS_rt_sigprocmask, restore);
        }
    }
    result
}
