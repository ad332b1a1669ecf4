//! Turns return addresses into functions, and finds where the program's own part of a stack starts.

use crate::heap::sampler::SYMBOLS;
use crate::report::mangled::PLUMBING;
use std::path::Path;

/// A call in a function, which may have been inlined.
#[derive(Clone, PartialEq, Eq, Hash, Default)]
pub struct Call {
    pub address: usize,
    pub function: String,
    /// Empty, and the line zero, without debug information.
    pub file: String,
    pub line: u32,
}

/// The calls at a return address, innermost first. A function with no name goes by the address.
pub fn resolve(address: usize) -> Vec<Call> {
    let (_guard, mut calls) = (SYMBOLS.lock(), Vec::new());
    backtrace::resolve(core::ptr::without_provenance_mut(address), |symbol| {
        calls.extend(symbol.name().map(|name| Call {
            address,
            function: format!("{name:#}"),
            file: symbol.filename().map(Path::to_string_lossy).unwrap_or_default().into(),
            line: symbol.lineno().unwrap_or(0),
        }));
    });
    if calls.is_empty() {
        calls.push(Call { address, function: format!("{address:#x}"), ..Call::default() });
    }
    calls
}

/// Frees what [`resolve`] has read.
pub fn forget() {
    let _guard = SYMBOLS.lock();
    backtrace::clear_symbol_cache();
}

/// A stack without the heap's and the standard library's calls at its inner end. Every block would
/// otherwise be put down to the same few functions.
pub fn programs_part<'a, 'b>(stack: &'a [&'b Call]) -> &'a [&'b Call] {
    let heap = stack.iter().position(|call| call.is_in_heap()).unwrap_or(0);
    let below = stack[heap..].iter().position(|call| !call.is_in_heap() && !call.is_standard());
    below.map_or(stack, |below| &stack[heap + below..])
}

/// These ask the file too, since inlined functions have bare names in a build with line tables only.
impl Call {
    fn is_in_heap(&self) -> bool {
        let sources = concat!(env!("CARGO_MANIFEST_DIR"), "/src/");
        crate_of(&self.function) == "numaheap" || self.file.starts_with(sources)
    }

    fn is_standard(&self) -> bool {
        const FOLDERS: [&str; 4] =
            ["/library/alloc/", "/library/core/", "/library/std/", "/rust/deps/"];

        self.function.starts_with("__rust")
            || PLUMBING.contains(&crate_of(&self.function))
            || FOLDERS.iter().any(|folder| self.file.contains(folder))
    }
}

/// The first crate that a function's name mentions: that of the type, or else of the trait.
fn crate_of(function: &str) -> &str {
    let (before, _) = function.split_once("::").unwrap_or_default();
    before.rsplit(|it: char| !it.is_alphanumeric() && it != '_').next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stack_starts_at_the_programs_innermost_call() {
        let calls = [
            "backtrace::backtrace::trace_unsynchronized",
            "numaheap::heap::refill",
            "<numaheap::NumaHeap as core::alloc::global::GlobalAlloc>::alloc",
            "__rustc::__rust_alloc",
            "<u8 as alloc::vec::spec_from_elem::SpecFromElem>::from_elem",
            "<alloc::vec::Vec<my_std::Row> as core::clone::Clone>::clone",
            "<my_std::Table as core::clone::Clone>::clone",
            "std::rt::lang_start",
        ]
        .map(|function| Call { function: function.into(), ..Call::default() });
        let stack = calls.each_ref();
        assert!(programs_part(&stack) == &stack[6..]);
        assert!(programs_part(&stack[..6]) == &stack[..6]);
    }
}
