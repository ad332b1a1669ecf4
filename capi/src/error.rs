//! How failures reach C. The pool's crate has the part that both libraries need.

pub use pool::error::{Failure, null_with};

pub fn abort(line: &str) -> ! {
    // SAFETY: the kernel only reads the line.
    unsafe { libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len()) };
    std::process::abort()
}
