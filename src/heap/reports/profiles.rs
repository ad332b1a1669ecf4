//! The folder of profiles: a file for the exit, one for the peak, and one for each request.

use super::names;
use crate::heap::sampler;
use crate::heap::sites::Moment;
use crate::sys::buffer::Buffer;
use crate::sys::call::Errno;
use crate::sys::file::Text;
use crate::sys::output::{Lossy, Path};
use crate::sys::{clock, stderr, thread};
use core::fmt::{self, Write};

/// Touching this file in the folder asks each process that writes there for a profile.
const REQUEST: &str = "request";

/// The peak is written while the program runs, since one that is killed for its memory has no exit. That
/// happens when it has grown by this share, and takes no more than this share of the time.
const PEAK_STEP: usize = 16;

/// What has been written so far.
pub struct Progress {
    request: Option<u64>,
    answers: u32,
    peak: usize,
    next_peak: u64,
    has_complained: bool,
}

impl Progress {
    pub const NEW: Self =
        Self { request: None, answers: 0, peak: 0, next_peak: 0, has_complained: false };

    pub fn prepare(&mut self, folder: &[u8]) {
        self.request = latest_request(folder);
        self.check(folder, Path::of(folder).and_then(|path| path.make_folder()));
    }

    /// Begins a process's own files. That of the peak waits until `first_peak`.
    pub fn start(&mut self, first_peak: u64) {
        (self.answers, self.peak, self.next_peak) = (0, 0, first_peak);
    }

    pub fn attend(&mut self, folder: &[u8], program: &[u8]) {
        let request = latest_request(folder);
        if core::mem::replace(&mut self.request, request) != request && request.is_some() {
            self.answers += 1;
            _ = save(folder, program, format_args!("{}", self.answers), Moment::Now);
        }
        let (peak, start) = (sampler::peak(), clock::millis());
        if peak.abs_diff(self.peak) > self.peak / PEAK_STEP && start >= self.next_peak {
            _ = save(folder, program, format_args!("peak"), Moment::Peak);
            (self.peak, self.next_peak) =
                (peak, start + (clock::millis() - start) * PEAK_STEP as u64);
        }
    }

    pub fn finish(&mut self, folder: &[u8], program: &[u8]) {
        self.check(folder, save(folder, program, format_args!("peak"), Moment::Peak));
        self.check(folder, save(folder, program, format_args!("exit"), Moment::Now));
    }

    fn check(&mut self, folder: &[u8], result: Result<(), Errno>) {
        if let Err(errno) = result
            && !core::mem::replace(&mut self.has_complained, true)
        {
            stderr::line(format_args!(
                "NUMAHEAP_PROFILE: can't write in \"{}\": {errno}",
                Lossy(folder)
            ));
        }
    }
}

fn latest_request(folder: &[u8]) -> Option<u64> {
    Path::new(folder, format_args!("/{REQUEST}")).ok()?.touched_at()
}

fn encode(program: &[u8], moment: Moment) -> Result<Buffer<u8>, Errno> {
    let sites = sampler::sites(moment).ok_or(Errno(libc::ENOMEM))?;
    names::profile(&sites, program).ok_or(Errno(libc::ENOMEM))
}

fn save(folder: &[u8], program: &[u8], event: fmt::Arguments, moment: Moment) -> Result<(), Errno> {
    let mut name = Text::<64>::new();
    let plain = |it: char| if it.is_ascii_alphanumeric() || "+-.".contains(it) { it } else { '_' };
    _ = Lossy(program).chars().try_for_each(|character| name.write_char(plain(character)));
    let (name, process) = (name.as_str().trim_start_matches('.'), thread::process_id());
    Path::new(folder, format_args!("/{name}.{process}.{event}.pb"))?
        .replace(&encode(program, moment)?)
}

/// Writes a profile of what is live to `file`.
#[cfg(feature = "internal-capi")]
pub fn write(file: &[u8]) -> Result<(), Errno> {
    Path::of(file)?.write(&encode(crate::sys::output::program_name(), Moment::Now)?)
}
