//! What unit tests share: trees of files that stand in for `/sys` and `/proc`, and a way to skip.

use std::io::{self, Write};
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};
use std::{env, fs, thread};

/// Says, past the harness's capture, why the test can't run here. Where a script has prepared the
/// machine for the test, it fails instead.
pub fn skip(why: &str) {
    assert!(env::var_os("HEAP_TESTS_NO_SKIPPING").is_none(), "the test must run here, but: {why}");
    let line = format!("skipped: {}: {why}\n", thread::current().name().unwrap_or_default());
    io::stderr().write_all(line.as_bytes()).unwrap();
}

/// An empty directory, removed with all its contents on drop.
pub struct Tree(String);

impl Tree {
    pub fn new() -> Self {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let serial = MADE.fetch_add(1, Ordering::Relaxed);
        let root = env::temp_dir().join(format!("numaheap-{}-{serial}", std::process::id()));
        fs::create_dir_all(&root).unwrap();
        Self(root.into_os_string().into_string().unwrap())
    }

    pub fn root(&self) -> &str {
        &self.0
    }

    /// Writes a file at a path relative to the root, with the directories above it.
    pub fn write(&self, path: &str, contents: impl AsRef<[u8]>) -> &Self {
        let path = Path::new(&self.0).join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
        self
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}
