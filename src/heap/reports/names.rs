//! Makes a profile of sampled stacks, with the names that the files' symbol tables have.

use crate::heap::sampler;
use crate::heap::sites::Site;
use crate::report::mangled;
use crate::report::pprof::{Name, Profile};
use crate::sys::buffer::Buffer;
use crate::sys::elf::{self, Code, Symbols};
use crate::sys::file::Text;
use core::fmt;

/// Longer names are cut, and so stay mangled.
const LONGEST_NAME: usize = 16 << 10;

/// A call that some stack has.
#[derive(Clone, Copy)]
struct Call {
    /// An address within the instruction, one short of where it returns to.
    address: usize,
    /// Its id in the profile, once it has a name.
    location: u64,
    is_plumbing: bool,
}

/// `None` if there is no memory for it.
pub fn profile(sites: &[Site], program: &[u8]) -> Option<Buffer<u8>> {
    let (mut addresses, mut calls, mut room) = (Buffer::new(), Buffer::new(), Buffer::new());
    sites.iter().for_each(|site| addresses.extend(site.stack()));
    addresses.sort_unstable();
    for same in addresses.whole()?.chunk_by(usize::eq) {
        calls.push(Call { address: same[0] - 1, location: 0, is_plumbing: false });
    }
    room.extend(&[0; LONGEST_NAME]);
    let (mut calls, mut room) = (calls.whole()?, room.whole()?);

    let mut profile = Profile::new(program, sampler::interval());
    elf::each_code(|code| {
        name_calls(within(&mut calls, &code.addresses), &code, &mut room, &mut profile)
    });
    name_the_rest(&mut calls, format_args!(""), 0, &mut profile);
    for site in sites {
        let call = |&address: &usize| calls[calls.partition_point(|it| it.address < address - 1)];
        let stack = site.stack().iter().map(call);
        // Every block would otherwise be put down to the same few functions.
        let own = stack.clone().position(|call| !call.is_plumbing).unwrap_or(0);
        profile.sample(stack.skip(own).map(|call| call.location), site.blocks(), site.bytes());
    }
    profile.finish()
}

fn within<'a>(calls: &'a mut [Call], addresses: &core::ops::Range<usize>) -> &'a mut [Call] {
    let first = calls.partition_point(|call| call.address < addresses.start);
    let count = calls[first..].iter().take_while(|call| call.address < addresses.end).count();
    &mut calls[first..first + count]
}

fn name_calls(calls: &mut [Call], code: &Code, room: &mut [u8], profile: &mut Profile) {
    if calls.is_empty() {
        return;
    }
    let symbols = Symbols::of(code);
    if let Some(symbols) = &symbols {
        symbols.each_function(|addresses, index| {
            let calls = within(calls, &addresses);
            if calls.first().is_some_and(|call| call.location == 0)
                && let Some(name) = symbols.name(index, room).and_then(|it| str::from_utf8(it).ok())
            {
                // pprof can't demangle a Rust name with the ending that link-time optimisation adds.
                let name = name.split_once(".llvm.").map_or(name, |(name, _)| name);
                let function = profile.function(Name::Mangled(name.as_bytes()), b"");
                for call in calls {
                    call.location = profile.location(call.address, function, 0);
                    call.is_plumbing = mangled::is_plumbing(name);
                }
            }
        });
    }
    let file = code.path.rsplit('/').next().unwrap_or_default();
    let bias = symbols.map_or(code.addresses.start, |symbols| symbols.bias);
    name_the_rest(calls, format_args!("{file}+"), bias, profile);
    calls.iter_mut().for_each(|call| call.is_plumbing |= file.starts_with("libnumaheap"));
}

/// A call in no known function goes by its address in its file, which `addr2line` takes.
fn name_the_rest(calls: &mut [Call], file: fmt::Arguments, bias: usize, profile: &mut Profile) {
    for call in calls.iter_mut().filter(|call| call.location == 0) {
        let name =
            Text::<320>::format(format_args!("{file}{:#x}", call.address.wrapping_sub(bias)));
        let name = name.as_ref().map_or("?", Text::as_str);
        let function = profile.function(Name::Plain(name.as_bytes()), b"");
        call.location = profile.location(call.address, function, 0);
    }
}
