//! Small things that all of these tests use.

use numaheap::pinned::{Error, ErrorKind};
use std::fmt::Debug;
use std::io::Write;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{fs, io, ptr, thread};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// Long enough for anything that is going to happen, on the busiest machine.
pub const FOREVER: Duration = Duration::from_secs(60);

pub fn page_size() -> usize {
    // SAFETY: the call only reads a setting.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Writes past the test harness, which would hide the output of a test that passes.
pub fn skipped(why: &str) {
    let test = thread::current().name().unwrap_or_default().to_owned();
    let line = format!("SKIPPED {test}: {why}\n");
    io::stderr().write_all(line.as_bytes()).unwrap();
}

fn kilobytes(text: &str, key: &str) -> usize {
    let line = text.lines().find_map(|line| line.strip_prefix(key)).unwrap();
    line.trim().trim_end_matches(" kB").parse::<usize>().unwrap() * KIB
}

/// `VmLck`: what the kernel says that this process has locked.
pub fn locked() -> usize {
    kilobytes(&fs::read_to_string("/proc/self/status").unwrap(), "VmLck:")
}

/// Sole use of `VmLck`, if this process may lock `bytes`. If not, the test is reported as skipped.
pub fn may_lock(bytes: usize) -> Option<MutexGuard<'static, ()>> {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: the mapping is new, and is removed untouched.
    let allowed = unsafe {
        let probe = libc::mmap(ptr::null_mut(), bytes, libc::PROT_READ, flags, -1, 0);
        let allowed = libc::mlock2(probe, bytes, libc::MLOCK_ONFAULT) == 0;
        libc::munmap(probe, bytes);
        allowed
    };
    if !allowed {
        skipped(&format!("needs `ulimit -l {}`", bytes / KIB));
    }
    allowed.then_some(turn)
}

/// The kernel's entry for the mapping that holds an address.
pub struct Smaps(String);

impl Smaps {
    pub fn at(address: *const u8) -> Option<Self> {
        let all = fs::read_to_string("/proc/self/smaps").unwrap();
        let holds = |line: &str| {
            let (start, end) = line.split(' ').next()?.split_once('-')?;
            let [start, end] = [start, end].map(|it| usize::from_str_radix(it, 16).ok());
            Some((start?..end?).contains(&address.addr()))
        };
        let mut lines = all.lines().skip_while(|line| holds(line) != Some(true));
        lines.next()?;
        let entry: Vec<_> = lines.take_while(|line| holds(line).is_none()).collect();
        Some(Self(entry.join("\n")))
    }

    pub fn bytes(&self, key: &str) -> usize {
        kilobytes(&self.0, key)
    }

    pub fn has_flag(&self, flag: &str) -> bool {
        let flags = self.0.lines().find(|line| line.starts_with("VmFlags:"));
        flags.unwrap().split(' ').any(|it| it == flag)
    }
}

/// Checks the kind of an error, and that its message has each of `words`.
#[track_caller]
pub fn assert_fails<T: Debug>(result: Result<T, Error>, kind: ErrorKind, words: &[&str]) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    for word in words {
        assert!(error.to_string().contains(word), "no {word:?} in: {error}");
    }
}

/// Waits for what another thread is bound to do.
#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < FOREVER, "it never happened");
        thread::sleep(Duration::from_millis(1));
    }
}

/// Runs `work` in a forked child, and fails if that does.
#[track_caller]
pub fn in_child(work: impl FnOnce()) {
    // SAFETY: the child runs only `work`, under an alarm, and never returns to the harness.
    unsafe {
        let child = libc::fork();
        assert!(child >= 0);
        if child == 0 {
            libc::alarm(FOREVER.as_secs() as u32);
            libc::_exit(panic::catch_unwind(AssertUnwindSafe(work)).is_err().into());
        }
        let mut status = 0;
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
        assert_eq!(status, 0, "the child failed; `--nocapture` shows why");
    }
}

pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
