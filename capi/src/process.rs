//! What is arranged as the library is loaded. The heap itself is set up by its first use.

use core::ffi::{c_char, c_int};

type Strings = *const *const c_char;

unsafe extern "C" {
    static mut environ: Strings;

    // glibc's lock on its list of streams. It is recursive.
    fn _IO_list_lock();
    fn _IO_list_unlock();
    fn _IO_list_resetlock();
}

#[used]
// SAFETY: the section holds functions that the loader calls, and this is one.
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn(c_int, Strings, Strings) = at_load;

/// Runs before any other library's constructor, even the C library's.
extern "C" fn at_load(_count: c_int, _arguments: Strings, environment: Strings) {
    // SAFETY: the C library is about to do the same, and there is no other thread until it has.
    // But a program's `.preinit_array` runs first, and an allocation there reads the variables.
    unsafe {
        if environ.is_null() {
            environ = environment;
        }
    }
    if cfg!(feature = "capi") {
        refuse_a_static_program();
    }
    watch_forks();
    crate::alone::find_originals();
}

/// With `libnumaheap.a` and `-static`, the functions in `alone` displace those that they should call,
/// and `fork` and `setuid` would fail.
fn refuse_a_static_program() {
    // SAFETY: the name ends in a zero byte.
    if unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"setuid".as_ptr()) }.is_null() {
        crate::error::abort(
            "numaheap: libnumaheap.a needs the shared glibc; link without -static\n",
        );
    }
}

/// `fork` must take the heap's locks last, since a thread may allocate while it holds any other.
/// It runs the handlers that were registered first last, so ours are registered now. After them it
/// would still lock the list of streams, for which `fflush(NULL)` may be waiting behind a `getline`
/// that allocates. So that lock is taken ahead of the heap's.
fn watch_forks() {
    heap::raw::watch_forks();
    // SAFETY: the library is never unloaded, and the lock is left as `fork` itself leaves it.
    unsafe {
        libc::pthread_atfork(Some(_IO_list_lock), Some(_IO_list_unlock), Some(_IO_list_resetlock));
    }
}
