//! How the library is linked.

fn main() {
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|system| system == "linux") {
        for argument in [
            "-soname,libnumaheap.so",
            // Its threads and exit hooks outlive any `dlclose`.
            "-z,nodelete",
            // See `process::at_load`.
            "-z,initfirst",
        ] {
            println!("cargo::rustc-cdylib-link-arg=-Wl,{argument}");
        }
        // Loading libgcc_s for Rust's panics would slow the start of every C program.
        println!("cargo::rustc-link-lib=static:-bundle=gcc_eh");
    }
}
