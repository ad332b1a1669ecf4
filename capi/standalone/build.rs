//! How the library is linked.

fn main() {
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|system| system == "linux") {
        // cargo-c gives a soname with a version.
        if !cfg!(feature = "capi") {
            println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libnumaheap_pool.so");
        }
        // Its threads and fork handlers outlive any `dlclose`.
        println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    }
}
