//! Every sample of a run, and the statistics drawn from them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::{fmt, fs};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::catalog::{Group, OURS, WORKLOADS, Workload};
use crate::machine;
use crate::programs::Lto;

// The figures that entrants report.
pub const SECONDS: &str = "seconds";
pub const FAULTS: &str = "faults";
pub const FILL_FAULTS: &str = "fill_faults";
pub const WORKER_FAULTS: &str = "worker_faults";
pub const P999: &str = "p999_seconds";
pub const LONGEST: &str = "longest_seconds";
pub const REQUEST_P999: &str = "request_p999_seconds";
pub const PEAK: &str = "peak_bytes";
pub const RESIDENT: &str = "resident_bytes";
pub const ANONYMOUS: &str = "anonymous_bytes";
pub const THREADS: &str = "threads";
pub const HUGE_SHARE: &str = "huge_share";

pub const MIB: f64 = (1 << 20) as f64;

#[derive(Serialize, Deserialize)]
pub struct Results {
    pub machine: String,
    pub cores: usize,
    /// The most rounds that a contest had.
    pub runs: usize,
    pub rows: Vec<Row>,
}

/// How a timed workload is built and run.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Setting {
    pub lto: Lto,
    pub threads: usize,
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let plural = if self.threads == 1 { "" } else { "s" };
        let lto = if self.lto == Lto::Fat { ", LTO" } else { "" };
        write!(f, "{} thread{plural}{lto}", self.threads)
    }
}

/// The outcome of one contest.
#[derive(Serialize, Deserialize)]
pub struct Row {
    pub workload: String,
    pub setting: Option<Setting>,
    /// By entrant and then by figure, in the order of the runs.
    samples: BTreeMap<String, BTreeMap<String, Vec<f64>>>,
}

impl Results {
    /// Of a run on this machine.
    pub fn new(rows: Vec<Row>, runs: usize) -> Self {
        Self { machine: machine::describe(), cores: machine::cores(), runs, rows }
    }

    /// With those of another run, which measured other workloads or other figures.
    pub fn and(mut self, other: Self) -> Self {
        if !self.machine.split("; ").any(|machine| machine == other.machine) {
            self.machine += &format!("; {}", other.machine);
        }
        self.runs = self.runs.max(other.runs);
        other.rows.into_iter().for_each(|row| self.add(row));
        self
    }

    /// Adds a row, or its figures to those of the same workload and setting.
    pub fn add(&mut self, row: Row) {
        let Some(same) = self.rows.iter_mut().find(|it| it.title() == row.title()) else {
            return self.rows.push(row);
        };
        for (entrant, figures) in row.samples {
            same.samples.entry(entrant).or_default().extend(figures);
        }
    }

    pub fn read(path: &Path) -> Result<Self> {
        let read = || anyhow::Ok(serde_json::from_slice(&fs::read(path)?)?);
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        let text = serde_json::to_string(self)? + "\n";
        fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
    }

    pub fn settings(&self) -> BTreeSet<Setting> {
        self.rows.iter().filter_map(|row| row.setting).collect()
    }

    pub fn row(&self, workload: &str, setting: Option<Setting>) -> Option<&Row> {
        let mut rows = self.rows.iter();
        rows.find(|row| row.workload == workload && row.setting == setting)
    }

    /// The rows at one setting whose group is wanted, in the catalog's order.
    pub fn rows(&self, setting: Setting, wanted: fn(Group) -> bool) -> Vec<&Row> {
        let row = |workload: &Workload| self.row(workload.name, Some(setting));
        let workloads = WORKLOADS.iter().filter(|workload| wanted(workload.group));
        workloads.filter_map(row).collect()
    }
}

impl Row {
    pub fn new(workload: &str, setting: Option<Setting>) -> Self {
        Self { workload: workload.into(), setting, samples: BTreeMap::new() }
    }

    pub fn add(&mut self, entrant: &str, figures: impl IntoIterator<Item = (String, f64)>) {
        let samples = self.samples.entry(entrant.into()).or_default();
        for (figure, value) in figures {
            samples.entry(figure).or_default().push(value);
        }
    }

    pub fn title(&self) -> String {
        title(&self.workload, self.setting)
    }

    /// Whether the workload's group is wanted.
    pub fn is_in(&self, wanted: fn(Group) -> bool) -> bool {
        WORKLOADS.iter().any(|workload| workload.name == self.workload && wanted(workload.group))
    }

    pub fn has(&self, entrant: &str) -> bool {
        self.samples.contains_key(entrant)
    }

    pub fn samples(&self, entrant: &str, figure: &str) -> Option<&[f64]> {
        Some(self.samples.get(entrant)?.get(figure)?)
    }

    /// The median of an entrant's runs.
    pub fn get(&self, entrant: &str, figure: &str) -> Option<f64> {
        quantile(self.samples(entrant, figure)?, 0.5)
    }

    /// An entrant's figure set against another's, in each round that both ran. The two ran within
    /// seconds of each other, so a slow spell of the machine mostly cancels out.
    fn paired(&self, names: [&str; 2], figure: &str, set: fn(f64, f64) -> f64) -> Option<Vec<f64>> {
        let rounds = self.samples(names[0], figure)?.iter().zip(self.samples(names[1], figure)?);
        Some(rounds.map(|(&ours, &theirs)| set(ours, theirs)).collect())
    }

    /// An entrant's figure over another's, in each round.
    pub fn ratios(&self, entrant: &str, other: &str, figure: &str) -> Option<Vec<f64>> {
        self.paired([entrant, other], figure, |ours, theirs| ours / theirs)
    }

    /// The median of those.
    pub fn ratio(&self, entrant: &str, other: &str, figure: &str) -> Option<f64> {
        quantile(&self.ratios(entrant, other, figure)?, 0.5)
    }

    /// The median over the rounds of an entrant's figure less another's.
    pub fn excess(&self, entrant: &str, other: &str, figure: &str) -> Option<f64> {
        quantile(&self.paired([entrant, other], figure, |ours, theirs| ours - theirs)?, 0.5)
    }

    /// The best peer at a figure: the one beside which numaheap does worst, round by round. In a run
    /// without numaheap, the first peer stands in for it.
    pub fn best_peer(&self, peers: impl Peers, figure: &str) -> Option<&'static str> {
        let peers = Vec::from_iter(peers);
        let judged =
            [OURS].iter().chain(&peers).find(|name| self.samples(name, figure).is_some())?;
        let ratios =
            peers.iter().filter_map(|&peer| Some((peer, self.ratio(judged, peer, figure)?)));
        Some(ratios.max_by(|a, b| a.1.total_cmp(&b.1))?.0)
    }

    /// An entrant's figure over that peer's.
    pub fn to_best(&self, entrant: &str, peers: impl Peers, figure: &str) -> Option<f64> {
        self.ratio(entrant, self.best_peer(peers, figure)?, figure)
    }
}

/// The names of the allocators among which the best is sought.
pub trait Peers: Iterator<Item = &'static str> {}

impl<T: Iterator<Item = &'static str>> Peers for T {}

/// A workload's name with its setting.
pub fn title(workload: &str, setting: Option<Setting>) -> String {
    setting.map_or(workload.into(), |setting| format!("{workload}, {setting}"))
}

/// The value a fraction `q` of the way through `values` in order, interpolating between two.
pub fn quantile(values: &[f64], q: f64) -> Option<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let position = sorted.len().checked_sub(1)? as f64 * q;
    let (below, above) = (sorted[position as usize], sorted[position.ceil() as usize]);
    Some(below + (above - below) * position.fract())
}

/// The geometric mean of a ratio over rows, provided that there are several and each has it.
pub fn geometric_mean(rows: &[&Row], ratio: impl Fn(&Row) -> Option<f64>) -> Option<f64> {
    let logarithms = rows.iter().map(|row| ratio(row).map(f64::ln));
    let sum: f64 = logarithms.sum::<Option<_>>()?;
    (rows.len() > 1).then(|| (sum / rows.len() as f64).exp())
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::catalog::peers;

    pub const SETTING: Setting = Setting { lto: Lto::Off, threads: 2 };

    pub fn row(workload: &str, times: &[(&str, f64)]) -> Row {
        let mut row = Row::new(workload, Some(SETTING));
        for &(entrant, seconds) in times {
            row.add(entrant, [(SECONDS.into(), seconds)]);
        }
        row
    }

    pub fn results(rows: Vec<Row>) -> Results {
        Results { machine: String::new(), cores: 2, runs: 1, rows }
    }

    #[test]
    fn quantiles_interpolate() {
        assert_eq!(quantile(&[9.0, 1.0, 2.0], 0.5), Some(2.0));
        assert_eq!(quantile(&[4.0, 1.0, 2.0, 9.0], 0.5), Some(3.0));
        assert_eq!(quantile(&[], 0.5), None);
    }

    #[test]
    fn the_best_peer_may_be_tuned_but_is_neither_numaheap_nor_a_reference() {
        let rivals = [("glibc", 8.0), ("jemalloc-tuned", 4.0)];
        let others = [("numaheap", 2.0), ("floor", 1.0), ("released", 1.0)];
        let row = row("chunks", &[&rivals[..], &others].concat());
        assert_eq!(row.to_best("numaheap", peers(), SECONDS), Some(0.5));
    }

    #[test]
    fn a_slow_spell_that_starts_within_a_round_does_not_sway_a_ratio() {
        let rounds = [(1.0, 2.0), (3.0, 2.0), (3.0, 6.0)];
        let times = rounds.map(|(ours, theirs)| [("numaheap", ours), ("glibc", theirs)]);
        assert_eq!(row("json", &times.concat()).to_best("numaheap", peers(), SECONDS), Some(0.5));
    }

    #[test]
    fn the_best_peer_is_not_the_one_with_the_lowest_median() {
        let rounds = [(1.0, 0.5, 2.0), (2.0, 3.0, 2.5), (6.0, 3.0, 7.0)];
        let times = rounds.map(|(a, b, c)| [("numaheap", a), ("glibc", b), ("mimalloc", c)]);
        let row = row("json", &times.concat());
        assert!(row.get("mimalloc", SECONDS) < row.get("glibc", SECONDS));
        assert_eq!(row.best_peer(peers(), SECONDS), Some("glibc"));
        assert_eq!(row.to_best("glibc", peers(), SECONDS), Some(1.0));
    }

    #[test]
    fn parts_join_without_losing_a_figure() {
        let mut tail = Row::new("trees", Some(SETTING));
        tail.add("glibc", [(P999.into(), 2.0)]);
        let times = results(vec![row("trees", &[("glibc", 1.0)])]);
        let all = times.and(results(vec![tail, row("aged", &[("glibc", 3.0)])]));
        let get = |workload, figure| all.row(workload, Some(SETTING))?.get("glibc", figure);
        let figures = [get("trees", SECONDS), get("trees", P999), get("aged", SECONDS)];
        assert_eq!(figures, [1.0, 2.0, 3.0].map(Some));
    }

    #[test]
    fn a_mean_needs_every_row() {
        let a = row("trees", &[("numaheap", 1.0), ("mimalloc", 1.0)]);
        let b = row("aged", &[("numaheap", 4.0), ("mimalloc", 1.0)]);
        let c = row("json", &[("numaheap", 4.0)]);
        let ratio = |row: &Row| row.ratio("numaheap", "mimalloc", SECONDS);
        assert_eq!(geometric_mean(&[&a, &b], ratio), Some(2.0));
        assert_eq!(geometric_mean(&[&a, &b, &c], ratio), None);
        assert_eq!(geometric_mean(&[&a], ratio), None);
    }
}
