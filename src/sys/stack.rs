//! The calling thread's stack, by the unwinder that the standard library links.

use core::ffi::{c_int, c_void};

type Step = unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int;

unsafe extern "C" {
    fn _Unwind_Backtrace(step: Step, argument: *mut c_void) -> c_int;
    fn _Unwind_GetIP(frame: *mut c_void) -> usize;
}

/// As many return addresses as fit in `room`, innermost first. None is zero. The unwinder may allocate.
#[inline]
pub fn trace(room: &mut [usize]) -> &[usize] {
    const GO_ON: c_int = 0;
    const STOP: c_int = 5;

    unsafe extern "C" fn step(frame: *mut c_void, trace: *mut c_void) -> c_int {
        // SAFETY: the unwinder passes one of its frames, and the argument below.
        let (address, (room, depth)) =
            unsafe { (_Unwind_GetIP(frame), &mut *trace.cast::<(&mut [usize], usize)>()) };
        let Some(place) = room.get_mut(*depth).filter(|_| address != 0) else { return STOP };
        (*place, *depth) = (address, *depth + 1);
        GO_ON
    }

    let mut trace = (room, 0_usize);
    // SAFETY: `step` gets the argument that it expects, and any number of threads may call this at once.
    super::call::keeping_errno(|| unsafe { _Unwind_Backtrace(step, (&raw mut trace).cast()) });
    &trace.0[..trace.1]
}
