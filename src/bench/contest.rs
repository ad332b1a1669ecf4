//! Rounds of trials that compare methods fairly on a noisy machine.

use std::io::{self, IsTerminal};
use std::{env, iter};

use super::{Method, Result, Sample, Size, Work, Workload, race};
use crate::sys::ids::NodeSet;
use crate::sys::numa::{self, Policy};
use crate::sys::topology::{Node, Topology};
use crate::sys::{headroom, numa_maps};

/// Runs that lie further apart than this factor were not alike, and their median means little.
const WIDEST_SPREAD: f64 = 1.5;

/// Of so many runs, the fastest and the slowest are put down to chance.
const RUNS_PER_OUTLIER: usize = 10;

/// Several methods on the same work.
pub struct Contest {
    pub work: Work,
    pub methods: Vec<Method>,
    pub runs: usize,
    /// The nodes whose CPUs do the work; `None` for wherever this process may run.
    pub nodes: Option<NodeSet>,
}

impl Contest {
    /// Refuses work that would swap, or end in the OOM killer.
    pub fn check_room(&self) -> Result<()> {
        let (needed, free) = (self.room(), free_memory());
        if needed > free {
            let (workload, needed, free) = (self.work.workload.key(), Size(needed), Size(free));
            let reason = format!("{workload} needs {needed} with its margin, and {free} is free");
            return Err(reason.into());
        }
        Ok(())
    }

    /// The buffers and a quarter more, for an allocator's rounding and stock.
    fn room(&self) -> usize {
        let footprint = self.work.footprint();
        footprint.saturating_add(footprint / 4)
    }

    /// Runs every method once in each round, starting each round with the next method.
    pub fn run(&self) -> Result<Vec<Outcome>> {
        self.check_room()?;
        let mut samples = vec![Vec::new(); self.methods.len()];
        for round in 0..self.runs {
            for turn in 0..self.methods.len() {
                let index = (round + turn) % self.methods.len();
                let method = self.methods[index];
                let (run, runs) = (round + 1, self.runs);
                status(&format!("run {run} of {runs}: {}", method.label()));
                let sample = self.trial(method);
                status("");
                samples[index].push(sample?);
            }
        }
        let outcomes = iter::zip(&self.methods, samples);
        Ok(outcomes.map(|(&method, samples)| Outcome { method, samples }).collect())
    }

    /// A hypervisor may take back free pages, and a first touch then costs up to twenty times
    /// more. So another process touches and frees more than the trial needs, just before it.
    fn trial(&self, method: Method) -> Result<Sample> {
        let touch =
            Work { workload: Workload::Chunks, count: self.room() / self.work.chunk, ..self.work };
        touch.run(Method::Floor, self.nodes.as_ref())?;
        self.work.run(method, self.nodes.as_ref())
    }
}

/// Replaces the last line of a terminal, and leaves a log alone.
fn status(text: &str) {
    if io::stderr().is_terminal() {
        eprint!("\x1b[K{text}\r");
    }
}

/// The least that RAM, the cgroups and the nodes that we are confined to have available.
pub fn free_memory() -> usize {
    let confined_to = match numa_maps::thread_policy() {
        Some(Policy::Bind(nodes)) => Some(nodes),
        _ => numa::allowed_nodes().ok(),
    };
    let on_nodes =
        confined_to.filter(|nodes| *nodes != Topology::SYSTEM.with_memory()).and_then(|nodes| {
            let memory = nodes.iter().map(|id| Topology::SYSTEM.memory(Node(id)));
            memory.map(|memory| Some(memory?.available)).sum()
        });
    let mut free = on_nodes.unwrap_or(usize::MAX);
    headroom::each(|bound| free = free.min(bound.available));
    free
}

/// 1, 2, 4 and so on, ending with `most`.
pub fn thread_counts(most: usize) -> Vec<usize> {
    let powers = iter::successors(Some(1), |count| Some(count * 2));
    let fewer = powers.take_while(|&count| count < most);
    fewer.chain([most]).collect()
}

/// What a reader of the results should know about how they were taken.
pub fn caveats() -> Vec<String> {
    let mut caveats = Vec::new();
    if cfg!(debug_assertions) {
        caveats.push("This is a debug build, so the times mean little: use --release.".into());
    }
    if race::BINDS {
        caveats.push("Each thread is bound to a CPU.".into());
    }
    for (name, value) in env::vars_os() {
        let (name, value) = (name.to_string_lossy(), value.to_string_lossy());
        let changes_malloc = ["LD_PRELOAD", "GLIBC_TUNABLES"].contains(&&*name);
        if (changes_malloc || name.to_ascii_uppercase().starts_with("NUMAHEAP_"))
            && !value.is_empty()
        {
            caveats.push(format!("{name} is set to {value:?}."));
        }
    }
    caveats
}

/// One method's trials.
pub struct Outcome {
    pub method: Method,
    pub samples: Vec<Sample>,
}

impl Outcome {
    /// The median of each figure on its own.
    pub fn median(&self) -> Sample {
        Sample {
            millis: self.median_of(|it| Some(it.millis)).unwrap_or(0.0),
            faults: self.median_of(|it| Some(it.faults as f64)).unwrap_or(0.0) as u64,
            peak: (self.median_of(|it| Some(it.peak? as f64))).map(|peak| peak as usize),
            huge: self.median_of(|it| it.huge),
            local: self.median_of(|it| it.local),
        }
    }

    /// The times of the fastest run and of the slowest, in milliseconds.
    pub fn spread(&self) -> (f64, f64) {
        let times = || self.samples.iter().map(|sample| sample.millis);
        (times().fold(f64::INFINITY, f64::min), times().fold(0.0, f64::max))
    }

    /// The same without outliers.
    fn usual_spread(&self) -> (f64, f64) {
        let mut times = Vec::from_iter(self.samples.iter().map(|sample| sample.millis));
        times.sort_by(f64::total_cmp);
        let outliers = times.len() / RUNS_PER_OUTLIER;
        (times[outliers], times[times.len() - 1 - outliers])
    }

    /// How many times slower its slow runs are than its fast ones, if that spoils the median.
    pub fn noise(&self) -> Option<f64> {
        let (fast, slow) = self.usual_spread();
        Some(slow / fast).filter(|&factor| factor > WIDEST_SPREAD)
    }

    /// Whether the two sets of times overlap, so that another contest might rank them otherwise.
    pub fn is_level_with(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.usual_spread(), other.usual_spread());
        ours.0 <= theirs.1 && theirs.0 <= ours.1
    }

    fn median_of(&self, figure: impl Fn(&Sample) -> Option<f64>) -> Option<f64> {
        let mut values: Vec<_> = self.samples.iter().filter_map(figure).collect();
        values.sort_by(f64::total_cmp);
        let upper = values.get(values.len() / 2)?;
        Some((values[(values.len() - 1) / 2] + upper) / 2.0)
    }
}
