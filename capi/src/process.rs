//! What is arranged as the library is loaded. The heap itself is set up by its first use.

unsafe extern "C" {
    // glibc's lock on its list of streams. It is recursive.
    fn _IO_list_lock();
    fn _IO_list_unlock();
    fn _IO_list_resetlock();
}

#[used]
// SAFETY: the section holds functions that the loader calls, and this is one.
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = at_load;

/// Runs before any other library's constructor.
///
/// `fork` must take the heap's locks last, since a thread may allocate while it holds any other.
/// It runs the handlers that were registered first last, so ours are registered now. After them it
/// would still lock the list of streams, for which `fflush(NULL)` may be waiting behind a `getline`
/// that allocates. So that lock is taken ahead of the heap's.
extern "C" fn at_load() {
    heap::raw::watch_forks();
    // SAFETY: the library is never unloaded, and the lock is left as `fork` itself leaves it.
    unsafe {
        libc::pthread_atfork(Some(_IO_list_lock), Some(_IO_list_unlock), Some(_IO_list_resetlock));
    }
}
