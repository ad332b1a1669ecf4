//! pprof's format, written as the parts come and with no allocation.
//!
//! A profile is one protocol buffer, whose fields may come in any order. The numbers below are those
//! of `profile.proto`.

use crate::sys::buffer::Buffer;
use crate::sys::clock;

const SAMPLE_TYPE: u64 = 1;
const SAMPLE: u64 = 2;
const MAPPING: u64 = 3;
const LOCATION: u64 = 4;
const FUNCTION: u64 = 5;
const STRING: u64 = 6;
const TIME: u64 = 9;
const PERIOD_TYPE: u64 = 11;
const PERIOD: u64 = 12;

/// A field's number and its value.
type Field = (u64, u64);

fn length_of(number: u64) -> u64 {
    u64::from((number | 1).ilog2() / 7 + 1)
}

/// No message has a field's number that takes a second byte.
fn length_of_all(fields: impl Iterator<Item = Field>) -> u64 {
    fields.map(|(_, value)| 1 + length_of(value)).sum()
}

/// How a function's name is written.
#[derive(Clone, Copy)]
pub enum Name<'a> {
    /// As people read it. pprof leaves it alone.
    Plain(&'a [u8]),
    /// As the linker has it. pprof demangles those of C++ and Rust.
    Mangled(&'a [u8]),
}

pub struct Profile {
    bytes: Buffer<u8>,
    strings: u64,
    functions: u64,
    locations: u64,
}

impl Profile {
    /// Starts the profile of a `program` that has a sample for every `interval` bytes.
    pub fn new(program: &[u8], interval: usize) -> Self {
        let mut this = Self { bytes: Buffer::new(), strings: 0, functions: 0, locations: 0 };
        this.string(b"");
        for (field, kind, unit) in [
            (SAMPLE_TYPE, "inuse_objects", "count"),
            (SAMPLE_TYPE, "inuse_space", "bytes"),
            (PERIOD_TYPE, "space", "bytes"),
        ] {
            let fields = [(1, this.string(kind.as_bytes())), (2, this.string(unit.as_bytes()))];
            this.message(field, fields.into_iter());
        }
        this.fields([
            (PERIOD, interval.min(i64::MAX as usize) as u64),
            (TIME, clock::wall().as_nanos() as u64),
        ]);
        // The one mapping says that names, files and lines are all there, so pprof looks for no binary.
        let fields =
            [(1, 1), (3, u64::MAX), (5, this.string(program)), (7, 1), (8, 1), (9, 1), (10, 1)];
        this.message(MAPPING, fields.into_iter());
        this
    }

    /// Adds a function, and returns its id.
    pub fn function(&mut self, name: Name, file: &[u8]) -> u64 {
        let (Name::Plain(text) | Name::Mangled(text)) = name;
        let (text, file) = (self.string(text), if file.is_empty() { 0 } else { self.string(file) });
        let system_name = if let Name::Mangled(_) = name { text } else { 0 };
        self.functions += 1;
        self.message(
            FUNCTION,
            [(1, self.functions), (2, text), (3, system_name), (4, file)].into_iter(),
        );
        self.functions
    }

    /// Adds a place in a function, and returns its id.
    pub fn location(&mut self, address: usize, function: u64, line: u32) -> u64 {
        self.locations += 1;
        let own = [(1, self.locations), (2, 1), (3, address as u64)].into_iter();
        let line = [(1, function), (2, line.into())].into_iter();
        self.header(LOCATION, length_of_all(own.clone()) + 2 + length_of_all(line.clone()));
        self.fields(own);
        self.message(4, line);
        self.locations
    }

    /// Adds what a stack of locations holds, innermost first.
    pub fn sample(&mut self, stack: impl Iterator<Item = u64> + Clone, blocks: u64, bytes: u64) {
        self.message(SAMPLE, stack.map(|id| (1, id)).chain([(2, blocks), (2, bytes)]));
    }

    /// The bytes, unless there was no memory for them.
    pub fn finish(self) -> Option<Buffer<u8>> {
        self.bytes.whole()
    }

    fn string(&mut self, text: &[u8]) -> u64 {
        self.header(STRING, text.len() as u64);
        self.bytes.extend(text);
        self.strings += 1;
        self.strings - 1
    }

    fn message(&mut self, field: u64, fields: impl Iterator<Item = Field> + Clone) {
        self.header(field, length_of_all(fields.clone()));
        self.fields(fields);
    }

    fn header(&mut self, field: u64, length: u64) {
        self.number(field << 3 | 2);
        self.number(length);
    }

    fn fields(&mut self, fields: impl IntoIterator<Item = Field>) {
        for (field, value) in fields {
            self.number(field << 3);
            self.number(value);
        }
    }

    fn number(&mut self, mut number: u64) {
        while number > 0x7f {
            self.bytes.push(number as u8 | 0x80);
            number >>= 7;
        }
        self.bytes.push(number as u8);
    }
}
