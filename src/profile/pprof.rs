//! Sampled stacks as a pprof message, with lines and inlined functions.

use super::symbols::{self, Call};
use crate::heap::sites::Site;
use crate::report::pprof::{Name, Profile};
use flate2::{Compression, write::GzEncoder};
use std::collections::HashMap;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;

pub fn encode(sites: &[Site], interval: usize) -> io::Result<Vec<u8>> {
    let mut calls = HashMap::new();
    for &address in sites.iter().flat_map(Site::stack) {
        calls.entry(address).or_insert_with(|| symbols::resolve(address));
    }
    let program = std::env::current_exe().unwrap_or_default();
    let mut profile = Profile::new(program.as_os_str().as_bytes(), interval);
    let (mut functions, mut locations) = (HashMap::new(), HashMap::<&Call, _>::new());
    for site in sites {
        let stack: Vec<_> = site.stack().iter().flat_map(|address| &calls[address]).collect();
        let ids = symbols::programs_part(&stack).iter().map(|&call| {
            *locations.entry(call).or_insert_with(|| {
                let Call { function: name, file, .. } = call;
                let new = || profile.function(Name::Plain(name.as_bytes()), file.as_bytes());
                let function = *functions.entry((name, file)).or_insert_with(new);
                profile.location(call.address, function, call.line)
            })
        });
        let ids: Vec<_> = ids.collect();
        profile.sample(ids.into_iter(), site.blocks(), site.bytes());
    }
    let mut gzip = GzEncoder::new(Vec::new(), Compression::default());
    gzip.write_all(&profile.finish().ok_or(io::ErrorKind::OutOfMemory)?)?;
    gzip.finish()
}
