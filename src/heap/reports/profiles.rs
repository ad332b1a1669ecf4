//! The folder of profiles: a file for the exit, one for the peak, and one for each request.

use super::complaint::Complaint;
use super::names;
use crate::heap::sampler;
use crate::heap::sites::Moment;
use crate::sys::buffer::Buffer;
use crate::sys::call::Errno;
use crate::sys::file::Text;
use crate::sys::output::{Lossy, Path};
use crate::sys::{clock, thread};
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
    /// The process that has claimed a stem for its files' names, and that stem's number.
    claim: Option<(u32, u32)>,
}

impl Progress {
    pub const NEW: Self = Self { request: None, answers: 0, peak: 0, next_peak: 0, claim: None };

    pub fn prepare(&mut self, folder: &[u8]) {
        self.request = latest_request(folder);
        complain(folder, Path::of(folder).and_then(|path| path.make_folder()));
    }

    /// Begins a process's own files. That of the peak waits until `first_peak`.
    pub fn start(&mut self, first_peak: u64) {
        (self.answers, self.peak, self.next_peak) = (0, 0, first_peak);
    }

    pub fn attend(&mut self, folder: &[u8], program: &[u8]) {
        let request = latest_request(folder);
        let is_asked =
            core::mem::replace(&mut self.request, request) != request && request.is_some();
        let (peak, start) = (sampler::peak(), clock::millis());
        let is_due = peak.abs_diff(self.peak) > self.peak / PEAK_STEP && start >= self.next_peak;
        // The peak's file comes first, since it is the one that claims the stem.
        if is_due || (is_asked && self.peak == 0) {
            complain(folder, self.save(folder, program, format_args!("peak"), Moment::Peak));
            (self.peak, self.next_peak) =
                (peak, start + (clock::millis() - start) * PEAK_STEP as u64);
        }
        if is_asked {
            self.answers += 1;
            let answer = self.answers;
            complain(folder, self.save(folder, program, format_args!("{answer}"), Moment::Now));
        }
    }

    pub fn finish(&mut self, folder: &[u8], program: &[u8]) {
        complain(folder, self.save(folder, program, format_args!("peak"), Moment::Peak));
        complain(folder, self.save(folder, program, format_args!("exit"), Moment::Now));
    }

    /// Another heap in this process, or an earlier one with its id, may have files in the folder. So the
    /// first save takes the first of `PROGRAM.PID`, `PROGRAM.PID-2`, ... that has no peak's file.
    fn save(
        &mut self,
        folder: &[u8],
        program: &[u8],
        event: fmt::Arguments,
        moment: Moment,
    ) -> Result<(), Errno> {
        let mut name = Text::<64>::new();
        let plain =
            |it: char| if it.is_ascii_alphanumeric() || "+-.".contains(it) { it } else { '_' };
        _ = Lossy(program).chars().try_for_each(|character| name.write_char(plain(character)));
        let (name, process) = (name.as_str().trim_start_matches('.'), thread::process_id());
        let path = |number, event: fmt::Arguments| match number {
            1 => Path::new(folder, format_args!("/{name}.{process}.{event}.pb")),
            _ => Path::new(folder, format_args!("/{name}.{process}-{number}.{event}.pb")),
        };
        let profile = encode(program, moment)?;
        let claimed = self.claim.filter(|&(owner, _)| owner == process);
        let mut number = claimed.map_or(1, |(_, number)| number);
        while claimed.is_none()
            && let Err(errno) = path(number, format_args!("peak"))?.create(b"")
        {
            if errno != Errno(libc::EEXIST) {
                return Err(errno);
            }
            number += 1;
        }
        self.claim = Some((process, number));
        path(number, event)?.replace(&profile)
    }
}

/// Complains if the folder takes no new file.
pub fn check(folder: &[u8]) {
    let trial = Path::new(folder, format_args!("/.{}~", thread::id()));
    let result = trial.and_then(|path| path.create(b"").map(|()| path.remove()));
    if result != Err(Errno(libc::EEXIST)) {
        complain(folder, result);
    }
}

fn complain(folder: &[u8], result: Result<(), Errno>) {
    static COMPLAINT: Complaint = Complaint::new();
    COMPLAINT.check("NUMAHEAP_PROFILE: can't write in", folder, result);
}

fn latest_request(folder: &[u8]) -> Option<u64> {
    Path::new(folder, format_args!("/{REQUEST}")).ok()?.touched_at()
}

fn encode(program: &[u8], moment: Moment) -> Result<Buffer<u8>, Errno> {
    let sites = sampler::sites(moment).ok_or(Errno(libc::ENOMEM))?;
    names::profile(&sites, program).ok_or(Errno(libc::ENOMEM))
}

/// Writes a profile of what is live to `file`.
#[cfg(feature = "internal-capi")]
pub fn write(file: &[u8]) -> Result<(), Errno> {
    Path::of(file)?.write(&encode(crate::sys::output::program_name(), Moment::Now)?)
}
