//! How failures reach C: as `errno`, and from the header's functions also as a message.

use core::cell::RefCell;
use core::ffi::{c_char, c_int};
use core::fmt::Display;
use heap::pinned::{self, ErrorKind};
use std::io::Write;

/// Room for any of our messages.
const MESSAGE_MAX: usize = 1024;

thread_local! {
    /// Not an array, because `dlopen` has only a few hundred bytes for this library's variables.
    static MESSAGE: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

/// Sets `errno`, and returns null.
#[cold]
pub fn null_with<T>(code: c_int) -> *mut T {
    // SAFETY: `errno` belongs to this thread.
    unsafe { *libc::__errno_location() = code };
    core::ptr::null_mut()
}

/// A failure that has been recorded, with its `errno`.
pub struct Failure(pub(crate) c_int);

impl Failure {
    /// Records the message for `numaheap_last_error`, if there is memory for it.
    pub fn new(code: c_int, message: impl Display) -> Self {
        _ = MESSAGE.try_with(|text| {
            let mut text = text.borrow_mut();
            text.clear();
            if text.try_reserve_exact(MESSAGE_MAX).is_ok() {
                text.resize(MESSAGE_MAX, 0);
                _ = write!(&mut text[..MESSAGE_MAX - 1], "{message}");
            }
        });
        Self(code)
    }

    pub fn null<T>(self) -> *mut T {
        null_with(self.0)
    }

    pub fn minus_one(self) -> c_int {
        self.null::<()>();
        -1
    }
}

pub fn status(result: Result<(), Failure>) -> c_int {
    result.map_or_else(Failure::minus_one, |()| 0)
}

impl From<heap::Error> for Failure {
    fn from(error: heap::Error) -> Self {
        let is_node = matches!(error, heap::Error::NoSuchNode { .. });
        Self::new(if is_node { libc::EINVAL } else { libc::ENOMEM }, error)
    }
}

impl From<pinned::Error> for Failure {
    fn from(error: pinned::Error) -> Self {
        let code = match error.kind() {
            ErrorKind::Exhausted | ErrorKind::LockLimit | ErrorKind::OutOfMemory => libc::ENOMEM,
            ErrorKind::InvalidInput => libc::EINVAL,
            ErrorKind::NoDriver | ErrorKind::NoDevice => libc::ENODEV,
            ErrorKind::Forked => libc::EPERM,
            ErrorKind::Capturing => libc::EBUSY,
            ErrorKind::Unsupported => libc::ENOTSUP,
            _ => libc::EIO,
        };
        Self::new(code, error)
    }
}

#[unsafe(no_mangle)]
extern "C" fn numaheap_last_error() -> *const c_char {
    let recorded = MESSAGE.try_with(|text| text.borrow().first().map(|_| text.borrow().as_ptr()));
    recorded.ok().flatten().map_or(c"".as_ptr(), <*const u8>::cast)
}
