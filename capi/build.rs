//! How the library is linked, and the version that CMake sees.

use std::path::Path;
use std::{env, fs};

fn main() {
    println!("cargo::rerun-if-changed=cmake/version.cmake.in");
    let version =
        include_str!("cmake/version.cmake.in").replace("@VERSION@", env!("CARGO_PKG_VERSION"));
    let out = env::var_os("OUT_DIR").unwrap();
    fs::write(Path::new(&out).join("numaheap-config-version.cmake"), version).unwrap();

    if env::var("CARGO_CFG_TARGET_OS").is_ok_and(|system| system == "linux") {
        // cargo-c gives a soname with a version, and installs the link that it takes. A plain build
        // has no such link, and must work from where it lies.
        if !cfg!(feature = "capi") {
            println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libnumaheap.so");
        }
        // Its threads and exit hooks outlive any `dlclose`.
        println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
        // See `process::at_load`.
        println!("cargo::rustc-cdylib-link-arg=-Wl,-z,initfirst");
        // Loading libgcc_s for Rust's panics would slow the start of every C program.
        println!("cargo::rustc-link-lib=static:-bundle=gcc_eh");
    }
}
