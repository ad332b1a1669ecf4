//! Builds the entrants' programs, and says where they are.
//!
//! Every dependency is compiled once, to machine code and bitcode together, and only the last step
//! is told whether to optimise across crates. A second Cargo profile would compile the peers' C and
//! C++ all over again.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::catalog::{OURS, RELEASED};

pub const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// The commit of the last release.
const RELEASE: &str = include_str!("../../../.ci/released").trim_ascii();

/// Link-time optimisation of the Rust code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Lto {
    /// Cargo's default release build: each allocation is a call.
    Off,
    /// `lto = "fat"`: an allocator written in Rust can be inlined.
    #[value(alias = "on")]
    Fat,
}

/// One build of one binary of the `entrant` package.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Program {
    pub allocator: &'static str,
    pub binary: &'static str,
    pub lto: Lto,
    /// Whether single calls to the allocator are timed.
    pub latency: bool,
}

impl Program {
    pub fn path(&self) -> PathBuf {
        let lto = if self.lto == Lto::Fat { "-lto" } else { "" };
        let latency = if self.latency { "-latency" } else { "" };
        let name = format!("{}-{}{lto}{latency}", self.allocator, self.binary);
        // Beside the harness's own folder, so that the two can be carried to another machine.
        let harness = env::current_exe().expect("/proc is mounted");
        harness.ancestors().nth(2).unwrap_or(&harness).join("entrants").join(name)
    }

    /// Brings the program up to date. Cargo keeps each set of features and flags apart, so this is
    /// quick when nothing has changed.
    pub fn build(&self) -> Result<()> {
        let path = self.path();
        let flags = env::var("RUSTFLAGS").unwrap_or_default() + " -Cembed-bitcode=yes";
        let mut cargo = Command::new(env!("CARGO"));
        cargo.current_dir(ROOT).env("RUSTFLAGS", flags);
        cargo.args("rustc --quiet --release --target-dir target --package entrant".split(' '));
        cargo.args(["--bin", self.binary, "--no-default-features"]);
        if self.allocator == RELEASED {
            // Cargo takes the crate from this folder in place of the one that the manifest names.
            cargo.args([
                "--features",
                OURS,
                "--config",
                &format!("paths=['{}']", unpack_release()?),
            ]);
        } else {
            cargo.args(["--features", self.allocator]);
        }
        if self.latency {
            cargo.args(["--features", "latency"]);
        }
        cargo.arg("--");
        if self.lto == Lto::Fat {
            cargo.arg("-Clto=fat");
        }
        // Two peers' crates build something slower than the allocator that its authors ship.
        match self.allocator {
            // Without CMake, its assertions stay on.
            "snmalloc" => cargo.env("CXXFLAGS", "-DNDEBUG"),
            // The linker drops its per-CPU caches and background work unless they are asked for.
            "tcmalloc" => cargo.args([
                "-Clink-arg=-Wl,-u,TCMalloc_Internal_ForceCpuCacheActivation",
                "-Clink-arg=-Wl,-u,MallocExtension_Internal_ProcessBackgroundActions",
            ]),
            _ => &mut cargo,
        };
        run(&mut cargo)?;
        let built = Path::new(ROOT).join("target/release").join(self.binary);
        fs::create_dir_all(path.with_file_name(""))?;
        fs::copy(built, &path).with_context(|| format!("cannot write {}", path.display()))?;
        Ok(())
    }
}

/// Runs a step of a build.
pub fn run(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| format!("cannot start {command:?}"))?;
    ensure!(status.success(), "{command:?} failed");
    Ok(())
}

/// Unpacks the released crate from the repository's history, and returns its folder.
fn unpack_release() -> Result<String> {
    let folder = format!("target/released-{RELEASE}");
    let script = "mkdir -p $1 && git -C ../.. archive $2 :!benches/peers | tar -xC $1";
    let mut shell = Command::new("bash");
    shell.current_dir(ROOT).args(["-o", "pipefail", "-c", script, "-", &folder, RELEASE]);
    ensure!(shell.status()?.success(), "`{RELEASED}` needs a clone that has commit {RELEASE}");
    Ok(folder)
}
