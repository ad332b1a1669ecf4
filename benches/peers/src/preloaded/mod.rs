//! `peers preloaded`: C, C++ and Python programs on `libnumaheap.so` and on Debian's allocators.

mod catalog;
mod process;

use std::fs;
use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::builder::PossibleValuesParser;

use crate::machine;
use crate::report::{count, mebibytes, ratio, time};
use crate::results::{FAULTS, PEAK, Row};
use crate::table::Table;
use catalog::{LIBRARIES, PIPELINE, PIPELINE_SOURCE, WORKLOADS, Workload, peers};

#[derive(clap::Args)]
pub struct Options {
    /// Workloads, separated by commas [default: all]
    #[arg(short, long, value_delimiter = ',', ignore_case = true)]
    #[arg(value_parser = PossibleValuesParser::new(WORKLOADS.iter().map(|it| it.name)))]
    workloads: Vec<String>,
    /// Runs of each allocator on each workload
    #[arg(short, long, default_value = "9")]
    runs: NonZeroUsize,
    /// Run the library and the pipeline as they were last built
    #[arg(long)]
    no_build: bool,
}

pub fn run(options: &Options) -> Result<()> {
    if !options.no_build {
        build()?;
    }
    let is_chosen = |workload: &&Workload| {
        let mut words = options.workloads.iter();
        options.workloads.is_empty() || words.any(|word| word.eq_ignore_ascii_case(workload.name))
    };
    let mut rows = Vec::new();
    for workload in WORKLOADS.iter().filter(is_chosen) {
        eprintln!("{}", workload.name);
        rows.push((workload, in_turns(workload, options.runs.get())?));
    }
    let tables: String = tables(&rows).iter().map(|table| format!("\n{table}")).collect();
    let method = format!("Medians of interleaved runs (n = {})", options.runs);
    let machine = machine::describe();
    Ok(write!(io::stdout(), "{machine}.\n{method}; ± is half the interquartile range.\n{tables}")?)
}

fn build() -> Result<()> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    fs::create_dir_all(root.join(PIPELINE).with_file_name(""))?;
    let (mut cargo, mut compiler) = (Command::new(env!("CARGO")), Command::new("g++"));
    cargo.args("build --quiet --release --target-dir target --package numaheap-capi".split(' '));
    compiler.args(["-O2", PIPELINE_SOURCE, "-ltbb", "-o", PIPELINE]);
    for command in [cargo.current_dir(root.join("../..")), compiler.current_dir(root)] {
        let status = command.status().with_context(|| format!("cannot start {command:?}"))?;
        ensure!(status.success(), "{command:?} failed");
    }
    Ok(())
}

/// One allocator at a time, each round starting with the next. Fails if any two outputs differ.
fn in_turns(workload: &Workload, runs: usize) -> Result<Row> {
    let (mut row, mut order, mut first) = (Row::new(workload.name, None), LIBRARIES.to_vec(), None);
    for _ in 0..runs * workload.repeats {
        for &(name, library) in &order {
            if workload.mebibytes > 0 {
                machine::warm(workload.mebibytes << 20)?;
            }
            let sample = process::run(workload, library)?;
            let (other, expected) = first.get_or_insert_with(|| (name, sample.checksum.clone()));
            ensure!(sample.checksum == *expected, "the outputs on {name} and on {other} differ");
            row.add(name, sample.figures);
        }
        order.rotate_left(1);
    }
    Ok(row)
}

fn tables(rows: &[(&Workload, Row)]) -> [Table; 5] {
    let by_allocator = |title: &str, cell: &dyn Fn(&Row, &str) -> Option<String>| {
        let names = || LIBRARIES.iter().map(|&(name, _)| name);
        let line = |(workload, row): &(&Workload, Row)| {
            let cells = names().map(|name| cell(row, name).unwrap_or_default());
            [workload.name.into()].into_iter().chain(cells).collect()
        };
        let header = ["workload"].into_iter().chain(names()).map(String::from).collect();
        Table { title: title.into(), header, rows: rows.iter().map(line).collect() }
    };
    let verdict = |(Workload { name, target, .. }, row): &(&Workload, Row)| {
        let value = (target.figure)(row)?;
        let word = if target.limit.allows(value) { "met" } else { "MISSED" };
        let what = format!("{name}: {}", target.what);
        Some(vec![what, target.limit.to_string(), format!("{value:.3} {word}")])
    };
    [
        by_allocator("Time", &time),
        by_allocator("Time over the best peer's", &|row, name| {
            row.to_best(name, peers()).map(ratio)
        }),
        by_allocator("Peak memory in MiB", &|row, name| row.get(name, PEAK).map(mebibytes)),
        by_allocator("Page faults", &|row, name| row.get(name, FAULTS).map(count)),
        Table {
            title: "Targets".into(),
            header: ["target", "limit", "figure"].map(String::from).into(),
            rows: rows.iter().filter_map(verdict).collect(),
        },
    ]
}
