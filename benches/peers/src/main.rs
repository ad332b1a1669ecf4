//! The peers' benchmark: the same workloads on numaheap and on other allocators.
//!
//! The [`options`] choose entrants and workloads from the [`catalog`]. The [`plan`] pairs them into
//! contests, has their [`programs`] built, and runs each [`job`] in a process of its own, in
//! [`turns`]. The [`results`] keep every sample; the [`report`], its [`targets`] and the [`chart`]
//! follow from them. [`preloaded`] is the same for C programs, and [`manual`] is a fixed set of both.

mod catalog;
mod chart;
mod job;
mod machine;
mod manual;
mod options;
mod plan;
mod preloaded;
mod programs;
mod report;
mod results;
mod table;
mod targets;
mod turns;

use std::fs;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};

use manual::Part;
use options::{Command, Options};
use results::Results;
use turns::Rounds;

fn main() -> ExitCode {
    let options = Options::parse();
    let result = match (&options.command, &options.manual) {
        (Some(Command::Preloaded(options)), _) => run_preloaded(options),
        (Some(Command::Publish), _) => manual::publish().and_then(|page| print(&page)),
        (None, Some(parts)) => run_manual(parts, &options),
        (None, None) => run(&options),
    };
    result
        .inspect_err(|error| eprintln!("error: {error:#}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn run_preloaded(options: &options::Preloaded) -> Result<()> {
    if !options.no_build {
        preloaded::build()?;
    }
    let rounds = Rounds { most: options.runs.get(), budget: None };
    print(&report::page(&[preloaded::section(&preloaded::run(&options.workloads, rounds)?)]))
}

/// Publishes after each part, so that a run that is cut short loses only the part that it was in.
fn run_manual(parts: &[Part], options: &Options) -> Result<()> {
    let parts = if parts.is_empty() { Part::value_variants() } else { parts };
    if !options.no_build {
        manual::build(parts)?;
    }
    if options.build_only {
        return Ok(());
    }
    let mut page = String::new();
    for part in parts {
        part.run(|usual| options.rounds(usual))?;
        page = manual::publish()?;
    }
    print(&page)
}

fn run(options: &Options) -> Result<()> {
    // Better to hear of a mistyped folder now than after the run.
    for path in [&options.json, &options.markdown, &options.svg] {
        let folder = path.as_ref().map(|path| path.with_file_name("."));
        if let Some(folder) = folder {
            ensure!(folder.is_dir(), "no folder {}", folder.display());
        }
    }
    let results = match &options.from {
        Some(path) => Results::read(path)?,
        None => {
            let contests = options.contests()?;
            if !options.no_build {
                plan::build(&contests)?;
            }
            if options.build_only {
                return Ok(());
            }
            plan::run(&contests, options.rounds(Rounds { most: 5, budget: None }))?
        }
    };
    let page = report::page(&[report::section(&results)]);
    let printed = print(&page);
    if let Some(path) = &options.json {
        results.write(path)?;
    }
    if let Some(path) = &options.markdown {
        write(path, page)?;
    }
    if let Some(path) = &options.svg {
        write(path, chart::svg(&results).context("no chart: no peer was timed")?)?;
    }
    printed
}

fn print(text: &str) -> Result<()> {
    Ok(io::stdout().write_all(text.as_bytes())?)
}

fn write(path: &Path, text: String) -> Result<()> {
    fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
}
