//! Threads, their clean-up, and `fork`.
//!
//! The C library may allocate in any of its functions here, so no lock may be held around them.

use super::call::{Errno, call, keeping_errno};
use super::ids::CpuSet;
use core::ffi::{CStr, c_void};
use core::mem::MaybeUninit;
use core::ptr;

fn process_id() -> usize {
    // SAFETY: the call touches no memory.
    unsafe { call(libc::SYS_getpid, []) }.unwrap_or(0)
}

/// The CPUs that the main thread may run on. The caller may be a worker that is tied to one of them.
pub fn affinity() -> Result<CpuSet, Errno> {
    let mut cpus = CpuSet::EMPTY;
    let arguments =
        [process_id(), size_of::<CpuSet>(), cpus.words_mut().as_mut_ptr().expose_provenance()];
    // SAFETY: the kernel writes at most the stated size.
    unsafe { call(libc::SYS_sched_getaffinity, arguments) }.map(|_| cpus)
}

/// Confines this thread to `cpus`. Only the heap's own threads call it.
pub fn set_affinity(cpus: &CpuSet) -> Result<(), Errno> {
    let arguments = [0, size_of::<CpuSet>(), cpus.words().as_ptr().expose_provenance()];
    // SAFETY: the kernel reads at most the stated size.
    unsafe { call(libc::SYS_sched_setaffinity, arguments) }.map(drop)
}

/// Names this thread, and keeps it from preempting others when it wakes.
pub fn become_background(name: &CStr) {
    let priority = 0_i32;
    let batch = [0, libc::SCHED_BATCH as usize, (&raw const priority).expose_provenance()];
    // SAFETY: the kernel only reads the name and the priority.
    unsafe {
        let _ =
            call(libc::SYS_prctl, [libc::PR_SET_NAME as usize, name.as_ptr().expose_provenance()]);
        let _ = call(libc::SYS_sched_setscheduler, batch);
    }
}

/// Ample for the helper. The default of 8 MiB would count against `ulimit -v` and `mlockall`.
const STACK_SIZE: usize = 256 << 10;

/// Starts a detached thread with every signal blocked, and says whether that worked.
pub fn spawn<T: Sync>(
    main: extern "C" fn(*mut c_void) -> *mut c_void,
    argument: &'static T,
) -> bool {
    let argument = ptr::from_ref(argument).cast_mut().cast();
    let mut attributes = MaybeUninit::uninit();
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    let mut thread = MaybeUninit::uninit();
    // SAFETY: each object is initialised by the first call that gets it. The new thread inherits
    // the full mask, and this one has its own back before we return.
    keeping_errno(|| unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let attributes = attributes.as_mut_ptr();
        libc::pthread_attr_init(attributes);
        libc::pthread_attr_setdetachstate(attributes, libc::PTHREAD_CREATE_DETACHED);
        libc::pthread_attr_setstacksize(attributes, STACK_SIZE + static_tls_size());
        let result = libc::pthread_create(thread.as_mut_ptr(), attributes, main, argument);
        libc::pthread_attr_destroy(attributes);
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
        result == 0
    })
}

/// The program's own thread-local data, which the C library carves out of every stack.
fn static_tls_size() -> usize {
    // SAFETY: the kernel hands every process the address and number of its program headers.
    let headers = unsafe {
        let first = ptr::with_exposed_provenance::<libc::Elf64_Phdr>(
            libc::getauxval(libc::AT_PHDR) as usize,
        );
        core::slice::from_raw_parts(first, libc::getauxval(libc::AT_PHNUM) as usize)
    };
    let tls = headers.iter().find(|header| header.p_type == libc::PT_TLS);
    tls.map_or(0, |header| (header.p_memsz as usize).next_multiple_of(64 << 10))
}

/// Calls a function when a thread that has set it ends.
#[derive(Clone, Copy)]
pub struct ExitHook(libc::pthread_key_t);

impl ExitHook {
    /// Makes a hook, unless the process has used up its keys. It does not allocate.
    pub fn new(on_exit: unsafe extern "C" fn(*mut c_void)) -> Option<Self> {
        let mut key = 0;
        // SAFETY: the call writes one key.
        (unsafe { libc::pthread_key_create(&raw mut key, Some(on_exit)) } == 0).then_some(Self(key))
    }

    /// Has the function called with `argument` when this thread ends.
    pub fn set<T>(self, argument: &'static T) -> bool {
        let argument = ptr::from_ref(argument).cast();
        // SAFETY: the key is valid, since it is never deleted.
        keeping_errno(|| unsafe { libc::pthread_setspecific(self.0, argument) == 0 })
    }
}

/// Registers functions to run before `fork`, and after it in the parent and in the child.
pub fn on_fork(before: extern "C" fn(), parent: extern "C" fn(), child: extern "C" fn()) {
    // SAFETY: the functions stay loaded, thanks to `stay_loaded`.
    keeping_errno(|| unsafe { libc::pthread_atfork(Some(before), Some(parent), Some(child)) });
}

/// Keeps `dlclose` from unloading the library that holds the heap, whose threads and exit hooks
/// would then run unmapped code.
pub fn stay_loaded() {
    let library_of = |address: *const c_void| {
        let mut info = MaybeUninit::<libc::Dl_info>::uninit();
        // SAFETY: `dladdr` fills `info` when it succeeds.
        unsafe { (libc::dladdr(address, info.as_mut_ptr()) != 0).then(|| info.assume_init()) }
    };
    keeping_errno(|| {
        // SAFETY: `getauxval` has no preconditions.
        let program =
            library_of(ptr::without_provenance(unsafe { libc::getauxval(libc::AT_PHDR) } as usize));
        if let Some(ours) = library_of(stay_loaded as *const c_void)
            && program.is_none_or(|program| program.dli_fbase != ours.dli_fbase)
        {
            let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
            // SAFETY: the name is the loader's own, and `RTLD_NOLOAD` runs no constructor.
            unsafe { libc::dlopen(ours.dli_fname, flags) };
        }
    });
}

/// A number that differs from one process to the next.
pub fn process_seed() -> usize {
    // The loader puts this function at a random address.
    (process_id() ^ (process_seed as *const ()).addr()).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_worker_on_one_cpu_still_learns_the_others() {
        let all = affinity().unwrap();
        if all.len() < 2 {
            return eprintln!("skipped: there is only one CPU");
        }
        set_affinity(&CpuSet::parse(&all.first().unwrap().to_string()).unwrap()).unwrap();
        assert_eq!(affinity().unwrap(), all);
    }
}
