//! Runs a program on a preloaded library, and measures it from outside.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Read};
use std::mem::MaybeUninit;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::catalog::{ENV, Workload};
use crate::job::{Killed, Sample, TIME_LIMIT};
use crate::results::{PEAK, SECONDS};

/// The figures cover the program's children too. Its checksum is of all that it prints.
pub fn run(workload: &Workload, library: &str) -> Result<Sample> {
    let mut command = Command::new(workload.command[0]);
    command.args(&workload.command[1..]).current_dir(env!("CARGO_MANIFEST_DIR"));
    // Cargo sets a search path, which would slow every start.
    command.env("LD_PRELOAD", library).env_remove("LD_LIBRARY_PATH");
    command.envs(ENV.iter().copied()).stdout(Stdio::piped()).stderr(Stdio::piped());
    // SAFETY: `alarm` is safe to call between `fork` and `exec`. Its timer survives the `exec`.
    unsafe {
        command.pre_exec(|| {
            libc::alarm(TIME_LIMIT);
            Ok(())
        })
    };

    let start = Instant::now();
    let mut child = command.spawn().with_context(|| format!("cannot start {command:?}"))?;
    let (mut output, mut errors) = (String::new(), String::new());
    child.stdout.take().context("no output")?.read_to_string(&mut output)?;
    child.stderr.take().context("no output")?.read_to_string(&mut errors)?;
    let (status, usage) = wait(child.id())?;
    let seconds = start.elapsed().as_secs_f64();

    ensure!(status.signal().is_none(), Killed(format!("{command:?}"), status));
    ensure!(status.success(), "{command:?} failed: {status}\n{errors}");
    // The loader only warns of a missing library, and runs the program on glibc.
    ensure!(!errors.contains("LD_PRELOAD"), "{errors}");
    let mut hasher = DefaultHasher::new();
    output.hash(&mut hasher);
    let checksum = format!("{:016x}", hasher.finish());
    let peak = usage.ru_maxrss as f64 * 1024.0;
    let figures = [(SECONDS, seconds), (PEAK, peak)];
    Ok(Sample { checksum, figures: figures.map(|(name, value)| (name.into(), value)).into() })
}

fn wait(child: u32) -> Result<(ExitStatus, libc::rusage)> {
    let (mut status, mut usage) = (0, MaybeUninit::uninit());
    // SAFETY: the call fills both when it succeeds.
    unsafe {
        let result = libc::wait4(child as libc::pid_t, &raw mut status, 0, usage.as_mut_ptr());
        ensure!(result != -1, io::Error::last_os_error());
        Ok((ExitStatus::from_raw(status), usage.assume_init()))
    }
}
