//! The command line.

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::builder::PossibleValuesParser;
use clap::{Parser, ValueEnum};

use crate::catalog::{ENTRANTS, WORKLOADS};
use crate::manual::Part;
use crate::plan::{self, Contest, Pass};
use crate::programs::Lto;
use crate::results::Setting;
use crate::turns::Rounds;
use crate::{machine, preloaded};

/// Threads for each core when the machine is oversubscribed.
const OVERSUBSCRIPTION: usize = 4;

/// Beyond this, the workloads' shares of work are too small to mean anything.
const MAX_THREADS: usize = 4096;

/// Builds a program for each allocator, runs the workloads on them in turns, and prints the results.
/// Lists are separated by commas.
#[derive(Parser)]
#[command(after_help = listing(), args_conflicts_with_subcommands = true)]
pub struct Options {
    #[command(subcommand)]
    pub command: Option<Command>,
    /// Run the manual's fixed set and publish it, or only these parts: large, general, memory, tail, helper, preloaded, counts
    #[arg(long, value_name = "PARTS", num_args = 0.., value_delimiter = ',', value_parser = part)]
    #[arg(conflicts_with_all = ["workloads", "entrants", "skip", "threads", "lto", "latency", "from", "json", "markdown", "svg"])]
    pub manual: Option<Vec<Part>>,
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
    /// Runs of each entrant on each workload [default: 5, or what suits a part of the manual]
    #[arg(short, long)]
    runs: Option<NonZeroUsize>,
    /// Stop running a peer once it has had this long on a workload
    #[arg(long, value_name = "SECONDS")]
    budget: Option<u32>,
    /// Link-time optimisation: `off`, `fat` or both
    #[arg(short, long, value_delimiter = ',', value_parser = lto, default_value = "off")]
    lto: Vec<Lto>,
    /// Add a pass that measures the slowest calls
    #[arg(long)]
    latency: bool,
    /// Build the programs into target/entrants, and stop
    #[arg(long, conflicts_with_all = ["no_build", "from", "json", "markdown", "svg"])]
    pub build_only: bool,
    /// Run the programs as they were last built
    #[arg(long)]
    pub no_build: bool,
    /// Run nothing, and report all that --json wrote to this file
    #[arg(long, value_name = "FILE", conflicts_with_all = ["workloads", "entrants", "skip", "threads", "runs", "budget", "lto", "latency"])]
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
pub enum Command {
    /// Run C, C++ and Python programs on libnumaheap.so and on the peers' libraries instead
    Preloaded(Preloaded),
    /// Run nothing, and write docs/results.md and docs/benchmarks.svg from the manual's samples
    Publish,
}

#[derive(clap::Args)]
pub struct Preloaded {
    /// Workloads, separated by commas [default: all]
    #[arg(short, long, value_delimiter = ',', ignore_case = true)]
    #[arg(value_parser = PossibleValuesParser::new(preloaded::WORKLOADS.iter().map(|it| it.name)))]
    pub workloads: Vec<String>,
    /// Runs of each allocator on each workload
    #[arg(short, long, default_value = "9")]
    pub runs: NonZeroUsize,
    /// Run the libraries and the programs as they were last built
    #[arg(long)]
    pub no_build: bool,
}

impl Options {
    /// The usual rounds, with what these options change.
    pub fn rounds(&self, usual: Rounds) -> Rounds {
        let budget = self.budget.map(f64::from).or(usual.budget);
        Rounds { most: self.runs.map_or(usual.most, usize::from), budget }
    }

    /// What these options ask to be run.
    pub fn contests(&self) -> Result<Vec<Contest>> {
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

        let mut contests = plan::contests(&workloads, &entrants, &settings, Pass::Whole);
        if self.latency {
            contests.extend(plan::contests(&workloads, &entrants, &settings, Pass::Calls));
        }
        ensure!(
            !contests.is_empty(),
            "nothing to run: some workloads need two threads or just one, and tuned peers and \
             references run only a few workloads (see --help)"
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

fn part(text: &str) -> Result<Part, String> {
    let names = Vec::from_iter(Part::value_variants().iter().map(Part::to_string));
    Part::from_str(text.trim(), true).map_err(|_| format!("expected {}", names.join(", ")))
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
        text += &format!("  {name:17}{group:10}{}{needs}\n", workload.about);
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
    fn single_calls_are_timed_where_there_are_enough() {
        let titles = titles(&["-w", "chunks,trees", "-t", "1", "--latency"]).unwrap();
        assert_eq!(
            titles,
            ["chunks, 1 thread", "trees, 1 thread", "trees, 1 thread, single calls"]
        );
    }

    #[test]
    fn a_mistake_is_named() {
        let error = |args: &[&str]| titles(args).unwrap_err().to_string();
        assert!(error(&["-e", "hoard"]).contains("`hoard`"));
        assert!(error(&["-t", "0"]).contains("1 to 4096"));
        assert!(error(&["-w", "handoff", "-t", "1"]).contains("two threads"));
    }
}
