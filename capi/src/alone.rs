//! The C library's functions for which the process must have no thread but its own.
//!
//! The kernel refuses some namespaces to a process with a second thread, and changes the credentials
//! of one thread at a time. A child that is made without `fork`'s handlers must not find a lock held.
//! So the helper leaves for each of these calls, and one that comes back is like its caller.

use crate::error::null_with;
use core::ffi::{c_char, c_int, c_void};
use core::sync::atomic::{AtomicPtr, Ordering::Relaxed};
use libc::{gid_t, uid_t};

/// The definition of `name`, a C string, that ours hides.
fn original(name: &str, cache: &AtomicPtr<c_void>) -> Option<*mut c_void> {
    if cache.load(Relaxed).is_null() {
        // SAFETY: the name ends in a zero byte.
        cache.store(unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr().cast()) }, Relaxed);
    }
    Some(cache.load(Relaxed)).filter(|function| !function.is_null())
}

macro_rules! without_helper {
    ($($(#[$condition:meta])? $name:ident($($parameter:ident: $type:ty),*);)*) => {
        #[allow(non_snake_case, reason = "as the functions are named")]
        struct Originals { $($(#[$condition])? $name: AtomicPtr<c_void>,)* }

        static ORIGINALS: Originals = Originals { $($(#[$condition])? $name: AtomicPtr::new(core::ptr::null_mut()),)* };

        /// Looks them all up ahead, since a signal handler or a child of `vfork` can't.
        pub fn find_originals() {
            $($(#[$condition])? original(concat!(stringify!($name), "\0"), &ORIGINALS.$name);)*
            // SAFETY: the call only forgets that an older C library lacks one of them.
            unsafe { libc::dlerror() };
        }

        $($(#[$condition])?
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($parameter: $type),*) -> c_int {
            let Some(function) = original(concat!(stringify!($name), "\0"), &ORIGINALS.$name) else {
                null_with::<u8>(libc::ENOSYS);
                return -1;
            };
            // SAFETY: that is the C library's function of this name and type, and our caller keeps
            // its contract. The heap never changes `errno`.
            heap::without_helper(|| unsafe {
                core::mem::transmute::<*mut c_void, unsafe extern "C" fn($($type),*) -> c_int>(function)($($parameter),*)
            })
        })*
    };
}

without_helper! {
    unshare(flags: c_int);
    setns(descriptor: c_int, kind: c_int);
    setuid(user: uid_t);
    seteuid(user: uid_t);
    setreuid(real: uid_t, effective: uid_t);
    setresuid(real: uid_t, effective: uid_t, saved: uid_t);
    setfsuid(user: uid_t);
    setgid(group: gid_t);
    setegid(group: gid_t);
    setregid(real: gid_t, effective: gid_t);
    setresgid(real: gid_t, effective: gid_t, saved: gid_t);
    setfsgid(group: gid_t);
    setgroups(count: usize, groups: *const gid_t);
    initgroups(user: *const c_char, group: gid_t);
    capset(header: *mut c_void, data: *const c_void);
    _Fork();
    // Its last three arguments are optional, and these processors pass them as they would fixed ones.
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    clone(main: *mut c_void, stack: *mut c_void, flags: c_int, argument: *mut c_void, parent_id: *mut c_void, storage: *mut c_void, child_id: *mut c_void);
}
