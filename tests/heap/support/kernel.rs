//! The kernel's account of this process.

use super::{Block, KIB, MIB};
use std::fs;
use std::path::{Path, PathBuf};
use std::ptr;

/// The text after `name:` in a file of /proc.
pub fn field(file: impl AsRef<Path>, name: &str) -> String {
    let text = fs::read_to_string(file).unwrap();
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    value.unwrap_or_else(|| panic!("no {name} in {text}")).trim().to_owned()
}

/// A field that is given in kB, in bytes.
pub fn bytes(file: &str, name: &str) -> usize {
    field(file, name).trim_end_matches(" kB").parse::<usize>().unwrap() * KIB
}

/// Anonymous memory in RAM, counted page by page.
pub fn resident() -> usize {
    bytes("/proc/self/smaps_rollup", "Anonymous")
}

/// The part of it that is on transparent huge pages.
pub fn on_huge_pages() -> usize {
    bytes("/proc/self/smaps_rollup", "AnonHugePages")
}

/// The most that was ever resident, less the program's code.
pub fn peak() -> usize {
    let status = "/proc/self/status";
    bytes(status, "VmHWM").saturating_sub(bytes(status, "RssFile") + bytes(status, "RssShmem"))
}

pub fn available() -> usize {
    bytes("/proc/meminfo", "MemAvailable")
}

pub fn mappings() -> usize {
    fs::read_to_string("/proc/self/maps").unwrap().lines().count()
}

pub fn page_size() -> usize {
    // SAFETY: the call has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Runs `work`, and counts this thread's page faults meanwhile, those in system calls included.
pub fn count_faults<T>(work: impl FnOnce() -> T) -> (T, usize) {
    let so_far = || {
        // SAFETY: the structure is plain integers, and the call fills it.
        unsafe {
            let mut usage = std::mem::zeroed();
            assert_eq!(libc::getrusage(libc::RUSAGE_THREAD, &raw mut usage), 0);
            usage.ru_minflt as usize
        }
    };
    let before = so_far();
    (work(), so_far() - before)
}

/// The percentage of the blocks' pages that are in RAM.
pub fn percent_present<'a>(blocks: impl IntoIterator<Item = &'a Block>) -> usize {
    let (mut present, mut all) = (0, 0);
    for block in blocks {
        let lead = block.start().addr() % page_size();
        let mut pages = vec![0_u8; (lead + block.size()).div_ceil(page_size())];
        // SAFETY: the kernel writes a byte for each page.
        let status = unsafe {
            libc::mincore(
                block.start().wrapping_sub(lead).cast(),
                lead + block.size(),
                pages.as_mut_ptr(),
            )
        };
        assert_eq!(status, 0);
        present += pages.iter().filter(|&page| page & 1 == 1).count();
        all += pages.len();
    }
    100 * present / all
}

/// The folders in /proc of this process's threads.
pub fn threads() -> Vec<PathBuf> {
    fs::read_dir("/proc/self/task").unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// Those of the heap's helpers.
pub fn helpers() -> Vec<PathBuf> {
    let is_helper =
        |thread: &PathBuf| fs::read(thread.join("comm")).is_ok_and(|name| name == b"numaheap\n");
    threads().into_iter().filter(is_helper).collect()
}

/// The numbers in a list such as `0-2,8`.
pub fn list(text: &str) -> Vec<u32> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        first.parse::<u32>().unwrap()..=last.parse().unwrap()
    };
    text.trim().split_terminator(',').flat_map(range).collect()
}

/// The CPUs that this thread may run on.
pub fn allowed_cpus() -> Vec<u32> {
    list(&field("/proc/thread-self/status", "Cpus_allowed_list"))
}

/// Memory that is not the heap's, as the rest of a program might map it.
pub struct Mapping {
    pub start: *mut u8,
    pub size: usize,
}

impl Mapping {
    pub fn new(size: usize) -> Option<Self> {
        let (access, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the kernel picks addresses that are not in use.
        let start = unsafe { libc::mmap(ptr::null_mut(), size, access, flags, -1, 0) };
        (start != libc::MAP_FAILED).then(|| Self { start: start.cast(), size })
    }

    /// Writes to every page, asking for huge ones.
    pub fn touch(self) -> Self {
        // SAFETY: the mapping is ours.
        unsafe {
            libc::madvise(self.start.cast(), self.size, libc::MADV_HUGEPAGE);
            (0..self.size)
                .step_by(page_size())
                .for_each(|offset| self.start.add(offset).write_volatile(1));
        }
        self
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours.
        unsafe { libc::munmap(self.start.cast(), self.size) };
    }
}

/// Whether a process that asks for 2 MiB transparent huge pages gets them. If not, says that the
/// test is skipped.
pub fn gives_huge_pages() -> bool {
    let before = on_huge_pages();
    let _probe = Mapping::new(16 * MIB).unwrap().touch();
    let gives = on_huge_pages() >= before + 14 * MIB;
    if !gives {
        super::skip("the kernel gives no transparent huge pages");
    }
    gives
}

/// One of the kernel's lists of nodes, such as `online` or `has_memory`.
pub fn nodes(which: &str) -> Vec<u32> {
    list(&fs::read_to_string(format!("/sys/devices/system/node/{which}")).unwrap_or("0".into()))
}

/// Binds this thread to one CPU.
pub fn move_to_cpu(cpu: u32) {
    // SAFETY: the set is plain integers, and the kernel only reads it.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::CPU_SET(cpu as usize, &mut set);
        assert_eq!(libc::sched_setaffinity(0, size_of_val(&set), &raw const set), 0);
    }
}
