//! One run in a process of its own: what to run, what comes back, and how both travel as text.

use std::env;
use std::ffi::CStr;
use std::process::{self, Command, Stdio};

use super::{Peer, Result, chunks, first_touch, peer, pipeline, race};
use crate::sys::ids::NodeSet;

/// Holds the trial in a child. The heap would warn about a name that starts with `NUMAHEAP_`.
pub const VARIABLE: &CStr = c"BENCHMARK_TRIAL";

/// Where a workload's buffers come from.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Method {
    /// The C library's `malloc`.
    System,
    /// Another `malloc`. To the trial's own process it is [`System`](Self::System).
    Preloaded(&'static Peer),
    /// The usual first attempt: `mmap(MAP_POPULATE)`, then `madvise(MADV_HUGEPAGE)`.
    Populate,
    /// numaheap, with nothing prepared.
    Cold,
    /// numaheap, after a `reserve` that is not timed.
    Reserved,
    /// No allocator: huge pages that are resident before the clock starts.
    Floor,
}

impl Method {
    pub const ALL: [Self; 5] =
        [Self::System, Self::Populate, Self::Cold, Self::Reserved, Self::Floor];

    /// Its name for programs.
    pub fn key(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::Preloaded(peer) => &peer.name,
            Self::Populate => "populate",
            Self::Cold => "numaheap",
            Self::Reserved => "numaheap-reserved",
            Self::Floor => "floor",
        }
    }

    /// Its name for people.
    pub fn label(self) -> &'static str {
        match self {
            Self::System => "system allocator",
            Self::Preloaded(peer) => &peer.name,
            Self::Populate => "MAP_POPULATE, madvise",
            Self::Cold => "numaheap, cold",
            Self::Reserved => "numaheap after reserve",
            Self::Floor => "floor",
        }
    }

    /// The method of a trial in [`VARIABLE`]. It does not allocate.
    pub fn of_trial(trial: &str) -> Option<Self> {
        let key = trial.split(' ').next()?;
        Self::ALL.into_iter().find(|method| method.key() == key)
    }
}

/// What the threads do.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Workload {
    /// Threads allocate chunks, fill them and keep them.
    Chunks,
    /// Producers grow vectors to about a chunk; consumers read and drop them.
    Pipeline,
    /// One thread allocates arrays; all write their own parts, and read them.
    FirstTouch,
}

impl Workload {
    pub const ALL: [Self; 3] = [Self::Chunks, Self::Pipeline, Self::FirstTouch];

    fn of_key(key: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|workload| workload.key() == key)
    }

    pub fn key(self) -> &'static str {
        match self {
            Self::Chunks => "chunks",
            Self::Pipeline => "pipeline",
            Self::FirstTouch => "first-touch",
        }
    }
}

/// A workload at a size: `count` buffers of `chunk` bytes, shared out among `threads`.
#[derive(Clone, Copy, Debug)]
pub struct Work {
    pub workload: Workload,
    pub chunk: usize,
    pub count: usize,
    pub threads: usize,
}

impl Work {
    /// The most memory that the buffers hold at once.
    pub fn footprint(self) -> usize {
        match self.workload {
            Workload::Chunks | Workload::FirstTouch => self.count * self.chunk,
            Workload::Pipeline => pipeline::footprint(self),
        }
    }

    /// The threads that really run: the pipeline has them in pairs.
    pub fn workers(self) -> usize {
        match self.workload {
            Workload::Chunks | Workload::FirstTouch => self.threads,
            Workload::Pipeline => 2 * pipeline::pairs(self),
        }
    }

    /// How many buffers fall to each of `workers`.
    pub(super) fn shares(self, workers: usize) -> impl Iterator<Item = usize> {
        (0..workers).map(move |index| (self.count + index) / workers)
    }

    /// Runs a trial in a child, on the CPUs of `nodes` if any are named.
    pub(super) fn run(self, method: Method, nodes: Option<&NodeSet>) -> Result<Sample> {
        let mut command = Command::new(env::current_exe()?);
        if let Some(nodes) = nodes {
            // Without `--all`, numactl rejects a node that has CPUs but no memory.
            command = Command::new("numactl");
            command.args(["--all", &format!("--cpunodebind={nodes}")]);
            command.arg(env::current_exe()?);
        }
        let (mut method_key, workload) = (method.key(), self.workload.key());
        if let Method::Preloaded(peer) = method {
            command.env("LD_PRELOAD", &peer.library);
            method_key = Method::System.key();
        }
        let (chunk, count, threads) = (self.chunk, self.count, self.threads);
        let trial = format!("{method_key} {workload} {chunk} {count} {threads}");
        command.env(VARIABLE.to_str()?, trial);
        let output = command.stderr(Stdio::inherit()).output()?;
        Sample::parse(&String::from_utf8_lossy(&output.stdout))
            .filter(|_| output.status.success())
            .ok_or_else(|| {
                let (label, status) = (method.label(), output.status);
                format!("a run of {workload} with \"{label}\" failed ({status})").into()
            })
    }

    fn of_trial(trial: &str) -> Option<Self> {
        let mut words = trial.split(' ').skip(1);
        let workload = Workload::of_key(words.next()?)?;
        let mut number = || words.next()?.parse().ok().filter(|&number| number > 0);
        Some(Self { workload, chunk: number()?, count: number()?, threads: number()? })
    }
}

/// What one trial measured.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub millis: f64,
    /// Page faults of the whole process while the clock ran, numaheap's helper included.
    pub faults: u64,
    /// The process's peak resident memory in bytes, if the kernel says; so too for the shares.
    pub peak: Option<usize>,
    /// The share of the buffers' memory that is in huge pages.
    pub huge: Option<f64>,
    /// The share of their pages that is on the node of the thread that filled them.
    pub local: Option<f64>,
}

impl Sample {
    fn line(self) -> String {
        let known = |value: Option<f64>| value.map_or("-".into(), |value| value.to_string());
        let peak = known(self.peak.map(|peak| peak as f64));
        let (huge, local) = (known(self.huge), known(self.local));
        format!("{} {} {peak} {huge} {local}", self.millis, self.faults)
    }

    fn parse(line: &str) -> Option<Self> {
        let mut words = line.split_whitespace();
        Some(Self {
            millis: words.next()?.parse().ok()?,
            faults: words.next()?.parse().ok()?,
            peak: words.next()?.parse().ok(),
            huge: words.next()?.parse().ok(),
            local: words.next()?.parse().ok(),
        })
    }
}

/// If this process was started for a trial, runs it and exits.
pub fn serve_trial() {
    let Some(trial) = VARIABLE.to_str().ok().and_then(|name| env::var(name).ok()) else {
        return;
    };
    if trial == peer::QUESTION {
        println!("{}", peer::provider().unwrap_or_default());
        process::exit(0);
    }
    let (Some(method), Some(work)) = (Method::of_trial(&trial), Work::of_trial(&trial)) else {
        race::give_up(format!("{VARIABLE:?} is for internal use; unset it"));
    };
    let workers = match work.workload {
        Workload::Chunks => chunks::workers(work, method),
        Workload::Pipeline => pipeline::workers(work, method),
        Workload::FirstTouch => first_touch::workers(work, method),
    };
    println!("{}", race::run(workers).line());
    process::exit(0);
}
