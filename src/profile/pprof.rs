//! Samples as a pprof message.

use super::symbols::{self, Call};
use crate::heap::sampler::Sample;
use flate2::{Compression, write::GzEncoder};
use libdd_profiling_protobuf::prost_impls::{self as message, Message, Profile};
use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;
use std::io::{self, Write};
use std::time::SystemTime;

/// The one mapping. It says that names are in the profile, so that pprof looks for no binary.
const MAPPING: u64 = 1;

/// Gives each distinct item its place in one of the message's lists.
struct Numbered<T>(HashMap<T, usize>);

impl<T: Eq + Hash> Numbered<T> {
    fn new() -> Self {
        Self(HashMap::new())
    }

    /// Counts from zero.
    fn index(&mut self, item: T) -> i64 {
        let next = self.0.len();
        *self.0.entry(item).or_insert(next) as i64
    }

    /// Counts from one.
    fn id(&mut self, item: T) -> u64 {
        self.index(item) as u64 + 1
    }

    /// The items in order, with their ids.
    fn into_list(self) -> impl Iterator<Item = (u64, T)> {
        let by_id = self.0.into_iter().map(|(item, index)| (index as u64 + 1, item));
        by_id.collect::<BTreeMap<_, _>>().into_iter()
    }
}

pub fn encode(samples: &[Sample], interval: usize) -> io::Result<Vec<u8>> {
    let mut gzip = GzEncoder::new(Vec::new(), Compression::default());
    gzip.write_all(&profile(samples, interval).encode_to_vec())?;
    gzip.finish()
}

/// The blocks and bytes that each stack stands for.
fn totals(samples: &[Sample]) -> BTreeMap<&[usize], (f64, f64)> {
    let mut totals = BTreeMap::<_, (f64, f64)>::new();
    for sample in samples {
        let (blocks, bytes) = totals.entry(sample.stack()).or_default();
        *blocks += sample.weight as f64 / sample.size as f64;
        *bytes += sample.weight as f64;
    }
    totals
}

fn profile(samples: &[Sample], interval: usize) -> Profile {
    let (totals, mut calls) = (totals(samples), HashMap::new());
    for &address in totals.keys().copied().flatten() {
        calls.entry(address).or_insert_with(|| symbols::resolve(address));
    }
    let program = std::env::current_exe().unwrap_or_default();
    let program = program.to_string_lossy();
    let (mut strings, mut functions, mut locations) =
        (Numbered::<&str>::new(), Numbered::new(), Numbered::<&Call>::new());
    // The format wants the empty string first.
    strings.index("");

    let samples = totals.iter().map(|(addresses, &(blocks, bytes))| {
        let stack: Vec<_> = addresses.iter().flat_map(|address| &calls[address]).collect();
        let stack = symbols::programs_part(&stack).iter();
        message::Sample {
            location_ids: stack.map(|call| locations.id(call)).collect(),
            values: vec![blocks.round() as i64, bytes as i64],
            labels: Vec::new(),
        }
    });
    let samples = samples.collect();
    let locations = locations.into_list().map(|(id, call)| message::Location {
        id,
        mapping_id: MAPPING,
        address: call.address as u64,
        lines: vec![message::Line {
            function_id: functions.id((&call.function, &call.file)),
            line: call.line.into(),
        }],
        is_folded: false,
    });
    let locations = locations.collect();
    // With no system name, pprof does not take Rust's `<Type as Trait>` for a template to shorten.
    let functions = functions.into_list().map(|(id, (name, file))| message::Function {
        id,
        name: strings.index(name),
        system_name: 0,
        filename: strings.index(file),
    });
    let functions = functions.collect();
    let mapping = message::Mapping {
        id: MAPPING,
        memory_limit: u64::MAX,
        filename: strings.index(&program),
        has_functions: true,
        has_filenames: true,
        has_line_numbers: true,
        has_inline_frames: true,
        ..Default::default()
    };
    let mut kind =
        |name, unit| message::ValueType { r#type: strings.index(name), unit: strings.index(unit) };
    Profile {
        sample_types: vec![kind("inuse_objects", "count"), kind("inuse_space", "bytes")],
        period_type: Some(kind("space", "bytes")),
        period: interval.try_into().unwrap_or(i64::MAX),
        time_nanos: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as i64,
        samples,
        mappings: vec![mapping],
        locations,
        functions,
        string_table: strings.into_list().map(|(_, text)| text.to_owned()).collect(),
        ..Profile::default()
    }
}
