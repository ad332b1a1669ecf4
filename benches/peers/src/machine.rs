//! The machine that the benchmark runs on.

use std::{env, fs, io, ptr, thread};

use anyhow::{Context, Result, ensure};

pub fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// The lowest and the highest number among the CPUs that this process may use.
pub fn first_and_last_cpu() -> [String; 2] {
    let cpus = field("/proc/self/status", "Cpus_allowed_list").unwrap_or_default();
    let ends = [cpus.split([',', '-']).next(), cpus.rsplit([',', '-']).next()];
    ends.map(|cpu| cpu.unwrap_or_default().into())
}

/// Bytes that the benchmark may use at once: nine tenths of what the kernel calls available.
pub fn spare_memory() -> Result<usize> {
    let available = field("/proc/meminfo", "MemAvailable").context("cannot read /proc/meminfo")?;
    Ok(available.trim_end_matches(" kB").parse::<usize>()? * 1024 / 10 * 9)
}

/// Touches and frees `bytes`. The host of a virtual machine takes back free pages, and then a first
/// touch costs up to twenty times more; after this, the next run gets pages that the host has mapped.
pub fn warm(bytes: usize) -> Result<()> {
    let bytes = bytes.min(spare_memory()?);
    let access = libc::PROT_READ | libc::PROT_WRITE;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: the mapping is new, is written only within its length, and is not used afterwards.
    unsafe {
        let base = libc::mmap(ptr::null_mut(), bytes, access, flags, -1, 0);
        ensure!(base != libc::MAP_FAILED, io::Error::last_os_error());
        libc::madvise(base, bytes, libc::MADV_HUGEPAGE);
        for offset in (0..bytes).step_by(4096) {
            base.cast::<u8>().add(offset).write_volatile(1);
        }
        libc::munmap(base, bytes);
    }
    Ok(())
}

/// One line on what could sway the figures, including allocator settings that entrants inherit.
pub fn describe() -> String {
    const SETTINGS: [&str; 5] =
        ["NUMAHEAP_", "MALLOC", "GLIBC_TUNABLES", "LD_PRELOAD", "RUSTFLAGS"];
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let huge_pages = read("/sys/kernel/mm/transparent_hugepage/enabled");
    let mut text = format!(
        "{} cores of {}, Linux {}, transparent huge pages: {}",
        cores(),
        field("/proc/cpuinfo", "model name").unwrap_or(env::consts::ARCH.into()),
        read("/proc/sys/kernel/osrelease").trim(),
        huge_pages.split(['[', ']']).nth(1).unwrap_or("absent"),
    );
    for (name, value) in env::vars_os() {
        let name = name.to_string_lossy();
        if SETTINGS.iter().any(|setting| name.contains(setting)) {
            text += &format!(", {name}={}", value.display());
        }
    }
    text
}

/// The value of the first line `name: value` in a file.
fn field(path: &str, name: &str) -> Option<String> {
    let text = fs::read_to_string(path).ok()?;
    let line = text.lines().find(|line| line.starts_with(name))?;
    Some(line.split_once(':')?.1.trim().into())
}
