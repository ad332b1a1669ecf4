//! C++'s `new` and `delete`, under the names that the Itanium ABI gives them.
//!
//! Four forms do the work: `new` and `delete`, plain and aligned. The standard defines the others
//! by calls to those, so a program may replace just a few and expect the rest to follow. The others
//! therefore go through [`linked`].
//!
//! Rust can neither throw nor catch a C++ exception. So a `new` that fails is handed to the same
//! operator in the program's own C++ library. That tries `malloc` again, runs the new-handler, and
//! throws. No frame that the exception passes here has anything to clean up.

use crate::{blocks, runtime};
use core::ffi::{CStr, c_void};
use core::mem::transmute;
use core::ptr::null_mut;

type New = unsafe extern "C-unwind" fn(usize) -> *mut u8;
type NewAligned = unsafe extern "C-unwind" fn(usize, usize) -> *mut u8;
type Delete = unsafe extern "C-unwind" fn(*mut u8);
type DeleteAligned = unsafe extern "C-unwind" fn(*mut u8, usize);

/// A `const std::nothrow_t &`.
type Nothrow = *const c_void;

/// The operator that the loader has chosen for this name: the program's own if it has one. The
/// volatile read keeps the compiler from assuming that it is ours.
macro_rules! linked {
    ($operator:ident as $type:ty) => {{
        static CHOSEN: $type = $operator;
        (&raw const CHOSEN).read_volatile()
    }};
}

/// Whether `function` lies in this library.
fn is_ours(function: usize) -> bool {
    unsafe extern "C" {
        // The linker puts these at the two ends of the library.
        static __ehdr_start: u8;
        static _end: u8;
    }
    ((&raw const __ehdr_start).addr()..(&raw const _end).addr()).contains(&function)
}

/// The C++ library's version of an operator that must not return null.
#[cold]
fn throwing(name: &CStr) -> *const c_void {
    runtime::operator(name).unwrap_or_else(|| {
        crate::error::abort(
            "numaheap: `new` failed, and no C++ library is loaded to throw bad_alloc\n",
        )
    })
}

#[unsafe(export_name = "_Znwm")]
unsafe extern "C-unwind" fn new(size: usize) -> *mut u8 {
    // SAFETY: the name gives the type.
    blocks::allocate_or(size, |size| unsafe {
        transmute::<*const c_void, New>(throwing(c"_Znwm"))(size)
    })
}

#[unsafe(export_name = "_ZnwmSt11align_val_t")]
unsafe extern "C-unwind" fn new_aligned(size: usize, align: usize) -> *mut u8 {
    let block = blocks::allocate(size, align);
    if !block.is_null() {
        return block;
    }
    // Some versions of libstdc++ round the size up to the alignment, and let that overflow.
    let size = size.min(isize::MAX as usize);
    // SAFETY: the name gives the type.
    unsafe {
        transmute::<*const c_void, NewAligned>(throwing(c"_ZnwmSt11align_val_t"))(size, align)
    }
}

#[unsafe(export_name = "_ZdlPv")]
unsafe extern "C-unwind" fn delete(block: *mut u8) {
    // SAFETY: the block is null or came from `new`.
    unsafe { blocks::free(block) }
}

#[unsafe(export_name = "_ZdlPvSt11align_val_t")]
unsafe extern "C-unwind" fn delete_aligned(block: *mut u8, _align: usize) {
    // SAFETY: the block is null or came from `new_aligned`.
    unsafe { blocks::free(block) }
}

/// A wrong size here usually means a base class without a virtual destructor.
#[unsafe(export_name = "_ZdlPvm")]
unsafe extern "C-unwind" fn delete_sized(block: *mut u8, size: usize) {
    // SAFETY: the two operators have the same contract.
    unsafe {
        let delete = linked!(delete as Delete);
        // After a new-handler, the C++ library asks for one byte in place of none.
        let may_check = cfg!(feature = "checked") && size > 0;
        if may_check && is_ours(delete as usize) && is_ours(linked!(new as New) as usize) {
            blocks::confirm(block, size, None);
        }
        delete(block);
    }
}

/// Defines operators that pass some of their arguments on to another.
macro_rules! forward {
    ($($symbol:literal fn $name:ident($($parameter:tt: $type:ty),*) $(-> $result:ty)?
        = ($target:ident as $signature:ty)($($argument:ident),*);)*) => {$(
        #[unsafe(export_name = $symbol)]
        unsafe extern "C-unwind" fn $name($($parameter: $type),*) $(-> $result)? {
            // SAFETY: the two operators have the same contract.
            unsafe { linked!($target as $signature)($($argument),*) }
        }
    )*};
}

forward! {
    "_Znam" fn new_array(size: usize) -> *mut u8 = (new as New)(size);
    "_ZnamSt11align_val_t" fn new_array_aligned(size: usize, align: usize) -> *mut u8
        = (new_aligned as NewAligned)(size, align);

    "_ZdlPvRKSt9nothrow_t" fn delete_nothrow(block: *mut u8, _: Nothrow)
        = (delete as Delete)(block);
    "_ZdaPv" fn delete_array(block: *mut u8) = (delete as Delete)(block);
    "_ZdaPvm" fn delete_array_sized(block: *mut u8, _: usize) = (delete_array as Delete)(block);
    "_ZdaPvRKSt9nothrow_t" fn delete_array_nothrow(block: *mut u8, _: Nothrow)
        = (delete_array as Delete)(block);

    "_ZdlPvmSt11align_val_t" fn delete_sized_aligned(block: *mut u8, _: usize, align: usize)
        = (delete_aligned as DeleteAligned)(block, align);
    "_ZdlPvSt11align_val_tRKSt9nothrow_t"
        fn delete_aligned_nothrow(block: *mut u8, align: usize, _: Nothrow)
        = (delete_aligned as DeleteAligned)(block, align);
    "_ZdaPvSt11align_val_t" fn delete_array_aligned(block: *mut u8, align: usize)
        = (delete_aligned as DeleteAligned)(block, align);
    "_ZdaPvmSt11align_val_t"
        fn delete_array_sized_aligned(block: *mut u8, _: usize, align: usize)
        = (delete_array_aligned as DeleteAligned)(block, align);
    "_ZdaPvSt11align_val_tRKSt9nothrow_t"
        fn delete_array_aligned_nothrow(block: *mut u8, align: usize, _: Nothrow)
        = (delete_array_aligned as DeleteAligned)(block, align);
}

/// Defines the nothrow forms of `new`, each with the throwing forms that it stands on. If the
/// program has replaced one of those, or memory is short, there may be an exception to catch, and
/// the C++ library's version takes over.
macro_rules! nothrow {
    ($($symbol:literal fn $name:ident($size:ident $(, $align:ident)?)
        over [$($base:ident)+] as $signature:ty;)*) => {$(
        #[unsafe(export_name = $symbol)]
        unsafe extern "C" fn $name($size: usize, $($align: usize,)? nothrow: Nothrow) -> *mut u8 {
            // SAFETY: the name gives the type, and all these operators have the same contract.
            unsafe {
                let bases = [$(linked!($base as $signature)),+];
                let replaced = bases.into_iter().find(|&base| !is_ours(base as usize));
                let block = match replaced {
                    None => blocks::allocate($size, 1 $(.max($align))?),
                    Some(_) => null_mut(),
                };
                if !block.is_null() {
                    return block;
                }
                let $size = $size.min(isize::MAX as usize);
                let name = CStr::from_bytes_with_nul_unchecked(concat!($symbol, "\0").as_bytes());
                match runtime::operator(name) {
                    Some(operator) => {
                        let operator: unsafe extern "C" fn(usize, $($align: usize,)? Nothrow) -> *mut u8 =
                            transmute(operator);
                        operator($size, $($align,)? nothrow)
                    }
                    None => replaced.map_or(null_mut(), |base| base($size $(, $align)?)),
                }
            }
        }
    )*};
}

nothrow! {
    "_ZnwmRKSt9nothrow_t" fn new_nothrow(size) over [new] as New;
    "_ZnamRKSt9nothrow_t" fn new_array_nothrow(size) over [new_array new] as New;
    "_ZnwmSt11align_val_tRKSt9nothrow_t" fn new_aligned_nothrow(size, align)
        over [new_aligned] as NewAligned;
    "_ZnamSt11align_val_tRKSt9nothrow_t" fn new_array_aligned_nothrow(size, align)
        over [new_array_aligned new_aligned] as NewAligned;
}
