//! Builds what the wheel carries beside this module: `libnumaheap.so` and the `numaheap` program.
//!
//! maturin builds one artifact, and stable Cargo can't depend on the others. So they are built here,
//! into `OUT_DIR`, where `pyproject.toml` has maturin look. `WHEEL_LIBRARY` and `WHEEL_PROGRAM` name
//! files that have been built already, by absolute paths.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

fn main() {
    /// maturin sets this. `cargo clippy` and the like need no wheel.
    const FOR_WHEEL: &str = "PYO3_BUILD_EXTENSION_MODULE";
    println!("cargo::rerun-if-env-changed={FOR_WHEEL}");
    if env::var_os(FOR_WHEEL).is_none() {
        return;
    }
    let is_supported = variable("CARGO_CFG_TARGET_OS") == "linux"
        && variable("CARGO_CFG_TARGET_ENV") == "gnu"
        && variable("CARGO_CFG_TARGET_POINTER_WIDTH") == "64";
    assert!(is_supported, "the Python package numaheap is for 64-bit Linux with glibc");

    carry("libnumaheap.so", "WHEEL_LIBRARY", &["--package=numaheap-capi"]);
    carry("numaheap", "WHEEL_PROGRAM", &["--package=numaheap", "--features=cli", "--bin=numaheap"]);
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|error| panic!("{name}: {error}"))
}

fn carry(name: &str, ready_made: &str, selection: &[&str]) {
    println!("cargo::rerun-if-env-changed={ready_made}");
    let file = env::var_os(ready_made).map_or_else(|| build(selection).join(name), PathBuf::from);
    println!("cargo::rerun-if-changed={}", file.display());
    fs::copy(&file, Path::new(&variable("OUT_DIR")).join(name))
        .unwrap_or_else(|error| panic!("can't copy {}: {error}", file.display()));
}

/// Returns the folder of the result. It is always optimised, since a debug build of the heap checks
/// itself at every step.
fn build(selection: &[&str]) -> PathBuf {
    for source in ["Cargo.toml", "Cargo.lock", "build.rs", "src", "capi"] {
        println!("cargo::rerun-if-changed=../{source}");
    }
    // The Cargo that runs this script holds the lock on its own folders.
    let (folder, target) = (Path::new(&variable("OUT_DIR")).join("target"), variable("TARGET"));
    let status = Command::new(variable("CARGO"))
        .args(["build", "--locked", "--release", "--target", &target])
        .args(selection)
        .envs([("CARGO_TARGET_DIR", &folder), ("CARGO_BUILD_BUILD_DIR", &folder)])
        .status();
    assert!(status.as_ref().is_ok_and(|it| it.success()), "cargo build {selection:?}: {status:?}");
    folder.join(target).join("release")
}
