//! Every sample of a run, and the statistics drawn from them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::catalog::{ENTRANTS, Entrant, Group, WORKLOADS, Workload};
use crate::programs::Lto;

// The figures that entrants report.
pub const SECONDS: &str = "seconds";
pub const FAULTS: &str = "faults";
pub const FILL_FAULTS: &str = "fill_faults";
pub const WORKER_FAULTS: &str = "worker_faults";
pub const P999: &str = "p999_seconds";
pub const PEAK: &str = "peak_bytes";
pub const RESIDENT: &str = "resident_bytes";
pub const ANONYMOUS: &str = "anonymous_bytes";
pub const THREADS: &str = "threads";

pub const MIB: f64 = (1 << 20) as f64;

#[derive(Serialize, Deserialize)]
pub struct Results {
    pub machine: String,
    pub cores: usize,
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
        write!(f, "{} thread{plural}, {}", self.threads, self.lto.label())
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

    /// The medians of the entrants that are wanted and took part.
    pub fn among(&self, wanted: fn(&Entrant) -> bool, figure: &str) -> Vec<(&'static str, f64)> {
        let median = |entrant: &Entrant| Some((entrant.name, self.get(entrant.name, figure)?));
        let entrants = ENTRANTS.iter().filter(|entrant| wanted(entrant));
        entrants.filter_map(median).collect()
    }

    /// The entrant with the lowest median of those wanted, and that median.
    pub fn best(&self, wanted: fn(&Entrant) -> bool, figure: &str) -> Option<(&'static str, f64)> {
        let medians = self.among(wanted, figure).into_iter();
        medians.min_by(|a, b| a.1.total_cmp(&b.1))
    }

    /// An entrant's figure over another's, in each round. The two ran within seconds of each other,
    /// so a slow spell of the machine mostly cancels out.
    fn ratios(&self, entrant: &str, other: &str, figure: &str) -> Option<Vec<f64>> {
        let rounds = self.samples(entrant, figure)?.iter().zip(self.samples(other, figure)?);
        Some(rounds.map(|(ours, theirs)| ours / theirs).collect())
    }

    /// The median of those.
    pub fn ratio(&self, entrant: &str, other: &str, figure: &str) -> Option<f64> {
        quantile(&self.ratios(entrant, other, figure)?, 0.5)
    }

    /// Those against the peer, tuned or not, beside which the entrant does worst.
    pub fn ratios_to_best(&self, entrant: &str, figure: &str) -> Option<Vec<f64>> {
        let peers = ENTRANTS.iter().filter(|peer| peer.is_peer());
        let ratios = peers.filter_map(|p| Some((p.name, self.ratio(entrant, p.name, figure)?)));
        self.ratios(entrant, ratios.max_by(|a, b| a.1.total_cmp(&b.1))?.0, figure)
    }

    /// The median of those.
    pub fn to_best(&self, entrant: &str, figure: &str) -> Option<f64> {
        quantile(&self.ratios_to_best(entrant, figure)?, 0.5)
    }
}

/// The value a fraction `q` of the way through `values` in order, interpolating between two.
pub fn quantile(values: &[f64], q: f64) -> Option<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let position = sorted.len().checked_sub(1)? as f64 * q;
    let (below, above) = (sorted[position as usize], sorted[position.ceil() as usize]);
    Some(below + (above - below) * position.fract())
}

/// The geometric mean of a ratio over rows, provided that every row has it.
pub fn geometric_mean(rows: &[&Row], ratio: impl Fn(&Row) -> Option<f64>) -> Option<f64> {
    let logarithms = rows.iter().map(|row| ratio(row).map(f64::ln));
    let sum: f64 = logarithms.sum::<Option<_>>()?;
    (!rows.is_empty()).then(|| (sum / rows.len() as f64).exp())
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub const SETTING: Setting = Setting { lto: Lto::Off, threads: 2 };

    pub fn row(workload: &str, times: &[(&str, f64)]) -> Row {
        let mut row = Row::new(workload, Some(SETTING));
        for &(entrant, seconds) in times {
            row.add(entrant, [(SECONDS.into(), seconds)]);
        }
        row
    }

    #[test]
    fn quantiles_interpolate() {
        assert_eq!(quantile(&[9.0, 1.0, 2.0], 0.5), Some(2.0));
        assert_eq!(quantile(&[4.0, 1.0, 2.0, 9.0], 0.5), Some(3.0));
        assert_eq!(quantile(&[], 0.5), None);
    }

    #[test]
    fn the_best_peer_may_be_tuned_but_is_neither_numaheap_nor_a_reference() {
        let peers = [("glibc", 8.0), ("jemalloc-tuned", 4.0)];
        let others = [("numaheap", 2.0), ("floor", 1.0)];
        let row = row("chunks", &[peers, others].concat());
        assert_eq!(row.to_best("numaheap", SECONDS), Some(0.5));
    }

    #[test]
    fn a_slow_spell_that_starts_within_a_round_does_not_sway_a_ratio() {
        let rounds = [(1.0, 2.0), (3.0, 2.0), (3.0, 6.0)];
        let times = rounds.map(|(ours, theirs)| [("numaheap", ours), ("glibc", theirs)]);
        assert_eq!(row("json", &times.concat()).to_best("numaheap", SECONDS), Some(0.5));
    }

    #[test]
    fn a_mean_needs_every_row() {
        let a = row("trees", &[("numaheap", 1.0), ("mimalloc", 1.0)]);
        let b = row("aged", &[("numaheap", 4.0), ("mimalloc", 1.0)]);
        let c = row("json", &[("numaheap", 4.0)]);
        let ratio = |row: &Row| row.ratio("numaheap", "mimalloc", SECONDS);
        assert_eq!(geometric_mean(&[&a, &b], ratio), Some(2.0));
        assert_eq!(geometric_mean(&[&a, &b, &c], ratio), None);
        assert_eq!(geometric_mean(&[], ratio), None);
    }
}
