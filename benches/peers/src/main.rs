//! The peers' benchmark: the same workloads on numaheap and on other allocators.
//!
//! The [`options`] choose entrants and workloads from the [`catalog`]. The [`plan`] pairs them into
//! contests, has their [`programs`] built, and runs each [`job`] in a process of its own. The
//! [`results`] keep every sample; the [`report`], its [`targets`] and the [`chart`] follow from them.

mod catalog;
mod chart;
mod job;
mod machine;
mod options;
mod plan;
mod preloaded;
mod programs;
mod report;
mod results;
mod table;
mod targets;

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use options::{Options, Part};
use plan::{Contest, Rounds};
use results::Results;

fn main() -> ExitCode {
    match run(&Options::read()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options) -> Result<()> {
    if let Some(Part::Preloaded(options)) = &options.part {
        return preloaded::run(options);
    }
    // Better to hear of a mistyped folder now than after the run.
    for path in [&options.json, &options.markdown, &options.svg] {
        let folder = path.as_ref().map(|path| path.with_file_name("."));
        if let Some(folder) = folder {
            ensure!(folder.is_dir(), "no folder {}", folder.display());
        }
    }
    let results = match &options.from {
        Some(path) => read(path).with_context(|| format!("cannot read {}", path.display()))?,
        None => {
            let contests = options.contests()?;
            if !options.no_build {
                build(&contests)?;
            }
            if options.build_only {
                return Ok(());
            }
            measure(&contests, options.rounds())?
        }
    };
    let markdown = report::markdown(&results);
    let printed = io::stdout().write_all(markdown.as_bytes());
    if let Some(path) = &options.json {
        write(path, serde_json::to_string(&results)? + "\n")?;
    }
    if let Some(path) = &options.markdown {
        write(path, markdown)?;
    }
    if let Some(path) = &options.svg {
        let svg = chart::svg(&results).context("no chart: no peer was timed")?;
        write(path, svg)?;
    }
    Ok(printed?)
}

fn build(contests: &[Contest]) -> Result<()> {
    let programs: BTreeSet<_> = contests.iter().flat_map(Contest::programs).collect();
    for program in programs {
        eprintln!("building {}", program.path().display());
        program.build()?;
    }
    Ok(())
}

fn measure(contests: &[Contest], rounds: Rounds) -> Result<Results> {
    let mut rows = Vec::new();
    for (index, contest) in contests.iter().enumerate() {
        eprintln!("[{}/{}] {}", index + 1, contests.len(), contest.title());
        rows.push(contest.run(rounds)?);
    }
    let Rounds { most: runs, budget } = rounds;
    Ok(Results { machine: machine::describe(), cores: machine::cores(), runs, budget, rows })
}

fn read(path: &Path) -> Result<Results> {
    Ok(serde_json::from_slice(&fs::read(path)?)?)
}

fn write(path: &Path, text: String) -> Result<()> {
    fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
}
