//! The command line.

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};

use crate::catalog::{ENTRANTS, WORKLOADS};
use crate::machine;
use crate::plan::{self, Contest, Rounds};
use crate::programs::{Lto, ROOT};
use crate::results::Setting;

/// Threads for each core when the machine is oversubscribed.
const OVERSUBSCRIPTION: usize = 4;

/// Beyond this, the workloads' shares of work are too small to mean anything.
const MAX_THREADS: usize = 4096;

/// With these the manual's set takes about ten minutes on two cores.
const MANUAL_ROUNDS: Rounds = Rounds { most: 5, budget: Some(1.0) };

/// Builds a program for each allocator, runs the workloads on them in turns, and prints the results.
/// Lists are separated by commas.
#[derive(Parser)]
#[command(after_help = listing(), args_conflicts_with_subcommands = true)]
pub struct Options {
    #[command(subcommand)]
    pub part: Option<Part>,
    /// Run the manual's fixed set, and write docs/results.md, docs/benchmarks.svg and target/results.json
    #[arg(long, conflicts_with_all = ["workloads", "entrants", "skip", "threads", "runs", "lto", "latency", "json", "markdown", "svg"])]
    manual: bool,
    /// Workloads or groups of them [default: all]
    #[arg(short, long, value_delimiter = ',', value_parser = word)]
    workloads: Vec<String>,
    /// Entrants or groups of them; no others are built [default: all]
    #[arg(short, long, value_delimiter = ',', value_parser = word)]
    entrants: Vec<String>,
    /// Workloads, entrants or groups to leave out
    #[arg(short = 'x', long, value_delimiter = ',', value_parser = word)]
    skip: Vec<String>,
    /// Thread counts: numbers, `all` (one for each core) or `over` (four for each core)
    #[arg(short, long, value_delimiter = ',', value_parser = threads, default_value = "1,all,over")]
    threads: Vec<usize>,
    /// Runs of each entrant on each workload
    #[arg(short, long, default_value = "5")]
    runs: NonZeroUsize,
    /// Link-time optimisation: `off`, `fat` or both
    #[arg(short, long, value_delimiter = ',', value_parser = lto, default_value = "off")]
    lto: Vec<Lto>,
    /// Add a pass that measures the p99.9 latency of a call
    #[arg(long)]
    latency: bool,
    /// Build the programs into target/entrants, and stop
    #[arg(long, conflicts_with_all = ["no_build", "from", "json", "markdown", "svg"])]
    pub build_only: bool,
    /// Run the programs as they were last built
    #[arg(long)]
    pub no_build: bool,
    /// Run nothing, and report all that --json wrote to this file
    #[arg(long, value_name = "FILE", conflicts_with_all = ["workloads", "entrants", "skip", "threads", "runs", "lto", "latency"])]
    pub from: Option<PathBuf>,
    /// Write every sample
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
    /// Write the report
    #[arg(long, value_name = "FILE")]
    pub markdown: Option<PathBuf>,
    /// Draw the times at the thread count nearest to the number of cores
    #[arg(long, value_name = "FILE")]
    pub svg: Option<PathBuf>,
}

#[derive(clap::Subcommand)]
pub enum Part {
    /// Run C, C++ and Python programs on libnumaheap.so and on Debian's allocators instead
    Preloaded(crate::preloaded::Options),
}

impl Options {
    /// The command line, with the files that `--manual` stands for.
    pub fn read() -> Self {
        let mut options = Self::parse();
        if options.manual {
            let file = |path| Some(Path::new(ROOT).join(path));
            options.json = file("target/results.json");
            options.markdown = file("../../docs/results.md");
            options.svg = file("../../docs/benchmarks.svg");
        }
        options
    }

    pub fn rounds(&self) -> Rounds {
        if self.manual { MANUAL_ROUNDS } else { Rounds { most: self.runs.get(), budget: None } }
    }

    /// What these options ask to be run.
    pub fn contests(&self) -> Result<Vec<Contest>> {
        if self.manual {
            return Ok(plan::for_the_manual());
        }
        let workload_tags = BTreeSet::from_iter(WORKLOADS.iter().flat_map(|w| w.tags()));
        let entrant_tags = BTreeSet::from_iter(ENTRANTS.iter().flat_map(|e| e.tags()));
        check("--workloads", &self.workloads, &workload_tags)?;
        check("--entrants", &self.entrants, &entrant_tags)?;
        check("--skip", &self.skip, &(&workload_tags | &entrant_tags))?;

        let chosen = |words: &[String], tags: &[&str]| {
            let names = |word: &String| word == "all" || tags.contains(&word.as_str());
            (words.is_empty() || words.iter().any(names)) && !self.skip.iter().any(names)
        };
        let workloads = WORKLOADS.iter();
        let workloads = Vec::from_iter(workloads.filter(|w| chosen(&self.workloads, &w.tags())));
        let entrants = ENTRANTS.iter();
        let entrants = Vec::from_iter(entrants.filter(|e| chosen(&self.entrants, &e.tags())));
        let at = |lto| self.threads.iter().map(move |&threads| Setting { lto, threads });
        let settings = self.lto.iter().copied().flat_map(at).collect();

        let contests = plan::contests(&workloads, &entrants, &settings, self.latency);
        ensure!(
            !contests.is_empty(),
            "nothing to run: some workloads need two threads, and tuned peers and references run \
             only a few workloads (see --help)"
        );
        Ok(contests)
    }
}

fn check(option: &str, words: &[String], known: &BTreeSet<&str>) -> Result<()> {
    for word in words {
        ensure!(
            word == "all" || known.contains(word.as_str()),
            "{option} does not know `{word}`; it accepts {}",
            Vec::from_iter(known.iter().copied()).join(", ")
        );
    }
    Ok(())
}

fn word(text: &str) -> Result<String, String> {
    Ok(text.trim().to_lowercase().replace('_', "-"))
}

fn lto(text: &str) -> Result<Lto, String> {
    Lto::from_str(text.trim(), true).map_err(|_| "expected `off` or `fat`".into())
}

fn threads(text: &str) -> Result<usize, String> {
    match word(text)?.as_str() {
        "all" => Ok(machine::cores()),
        "over" => Ok(machine::cores() * OVERSUBSCRIPTION),
        number => (number.parse().ok())
            .filter(|count| (1..=MAX_THREADS).contains(count))
            .ok_or(format!("expected 1 to {MAX_THREADS}, `all` or `over`")),
    }
}

fn listing() -> String {
    let mut text = String::from("Workloads, with their groups (`synthetic` is all but `real`):\n");
    for workload in WORKLOADS {
        let [name, group, _] = workload.tags();
        let needs = match workload.min_threads {
            1 => String::new(),
            count => format!(" (from {count} threads)"),
        };
        text += &format!("  {name:17}{group:9}{}{needs}\n", workload.about);
    }
    text += "\nEntrants, with their groups and workloads:\n";
    for entrant in ENTRANTS {
        let [name, group, _] = entrant.tags();
        let runs = WORKLOADS.iter().filter(|w| entrant.runs(w).is_some());
        let runs = match Vec::from_iter(runs.map(|workload| workload.name)) {
            names if names.len() == WORKLOADS.len() => "all".into(),
            names => names.join(", "),
        };
        text += &format!("  {name:17}{group:12}{runs}\n");
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    fn titles(args: &[&str]) -> Result<Vec<String>> {
        let options = Options::try_parse_from([&["peers"], args].concat())?;
        Ok(options.contests()?.iter().map(Contest::title).collect())
    }

    #[test]
    fn lists_are_read_as_people_type_them() {
        let args = ["-w", "Small_Churn, growing", "-t", "2, 1,2", "-l", " FAT"];
        let expected = [
            "small-churn, 1 thread, LTO",
            "growing, 2 threads, LTO",
            "small-churn, 2 threads, LTO",
        ];
        assert_eq!(titles(&args).unwrap(), expected);
    }

    #[test]
    fn memory_is_measured_once() {
        let titles = titles(&["-w", "many-threads,idle", "-l", "off,fat"]).unwrap();
        assert_eq!(titles, ["many-threads", "idle"]);
    }

    #[test]
    fn the_manual_has_every_workload() {
        let titles = titles(&["--manual"]).unwrap();
        for workload in WORKLOADS.iter().filter(|w| w.min_threads <= machine::cores()) {
            let named = |title: &String| title.split(',').next() == Some(workload.name);
            assert!(titles.iter().any(named), "{}", workload.name);
        }
    }

    #[test]
    fn a_mistake_is_named() {
        let error = |args: &[&str]| titles(args).unwrap_err().to_string();
        assert!(error(&["-e", "hoard"]).contains("`hoard`"));
        assert!(error(&["-t", "0"]).contains("1 to 4096"));
        assert!(error(&["-w", "handoff", "-t", "1"]).contains("two threads"));
    }
}
