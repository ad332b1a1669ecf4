//! What numaheap aims for, each as a figure of one run and a limit on it.

use std::fmt;

use crate::catalog::{Entrant, Group, OURS, Role};
use crate::results::*;

pub struct Target {
    pub what: &'static str,
    pub limit: Limit,
    pub figure: Figure,
}

#[derive(Clone, Copy)]
pub enum Limit {
    AtMost(f64),
    Under(f64),
    AtLeast(f64),
}
use Limit::*;

impl Limit {
    pub fn allows(self, value: f64) -> bool {
        match self {
            AtMost(limit) => value <= limit,
            Under(limit) => value < limit,
            AtLeast(limit) => value >= limit,
        }
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            AtMost(limit) => write!(f, "≤ {limit}"),
            Under(limit) => write!(f, "< {limit}"),
            AtLeast(limit) => write!(f, "≥ {limit}"),
        }
    }
}

type OfRow = fn(&Row) -> Option<f64>;

/// How a target's figure follows from the results.
#[derive(Clone, Copy)]
pub enum Figure {
    /// From one timed workload.
    Of(&'static str, OfRow),
    /// From one timed workload, run on at least 16 threads with a core for each.
    Wide(&'static str, OfRow),
    /// From one timed workload, run on one thread with a core to spare.
    Alone(&'static str, OfRow),
    /// From one workload that measures memory alone.
    Memory(&'static str, OfRow),
    /// The geometric mean over groups of workloads.
    Mean(fn(Group) -> bool, OfRow),
    /// The highest over groups of workloads.
    Worst(fn(Group) -> bool, OfRow),
    /// How much more an operation of this workload slows, from one thread to several with a core
    /// each, than the loop that does not allocate.
    Scaling(&'static str),
}
use Figure::*;

/// "Level" and "as well as" allow for the noise between runs.
const LEVEL: Limit = AtMost(1.05);

#[rustfmt::skip]
pub const TARGETS: &[Target] = &[
    target("chunks: speed-up over glibc", AtLeast(5.0), Of("chunks", |r| r.ratio("glibc", OURS, SECONDS))),
    target("chunks: speed-up over the best peer", AtLeast(1.0), Of("chunks", speed_up)),
    target("chunks: the same on 16 or more cores", AtLeast(1.0), Wide("chunks", speed_up)),
    target("chunks: faults", Under(1000.0), Of("chunks", |r| r.get(OURS, FAULTS))),
    target("chunks after reserve: time / floor", AtMost(1.1), Of("chunks", |r| r.ratio("reserved", "floor", SECONDS))),
    target("chunks after reserve: faults on chunks", AtMost(0.0), Of("chunks", |r| r.get("reserved", FILL_FAULTS))),
    target("chunks: time / the same with no helper", LEVEL, Of("chunks", |r| r.ratio(OURS, "no-helper", SECONDS))),
    target("paced: time / floor", AtMost(1.25), Alone("paced", |r| r.ratio(OURS, "floor", SECONDS))),
    target("paced: the worker's faults", Under(100.0), Alone("paced", |r| r.get(OURS, WORKER_FAULTS))),
    target("chunk-reuse: speed-up over the best peer", AtLeast(3.0), Of("chunk-reuse", speed_up)),
    target("chunk-reuse: the same, further aim", AtLeast(5.0), Of("chunk-reuse", speed_up)),
    target("growing: speed-up over the best peer", AtLeast(1.0), Of("growing", speed_up)),
    target("growing: the same, further aim", AtLeast(1.3), Of("growing", speed_up)),
    target("growing: peak / the fastest peer's", AtMost(1.0), Of("growing", peak_to_fastest)),
    target("buffers: speed-up over the best default", AtLeast(2.0), Of("buffers", speed_up_over_defaults)),
    target("buffers: speed-up over tuned jemalloc", AtLeast(1.0), Of("buffers", |r| r.ratio("jemalloc-tuned", OURS, SECONDS))),
    target("buffers: peak / tuned jemalloc's", AtMost(1.0), Of("buffers", |r| r.ratio(OURS, "jemalloc-tuned", PEAK))),
    target("small: mean time / mimalloc's", LEVEL, Mean(|g| g == Group::Small, |r| r.ratio(OURS, "mimalloc", SECONDS))),
    target("general: worst time / the best peer's", AtMost(1.05), Worst(Group::is_general, |r| r.to_best(OURS, SECONDS))),
    target("general: mean time / the best peer's", Under(1.0), Mean(Group::is_general, |r| r.to_best(OURS, SECONDS))),
    target("general: mean speed-up over mimalloc", AtLeast(1.2), Mean(Group::is_general, |r| r.ratio("mimalloc", OURS, SECONDS))),
    target("general: mean peak / mimalloc's", AtMost(1.0), Mean(Group::is_general, |r| r.ratio(OURS, "mimalloc", PEAK))),
    target("worst peak / (1.25 × median peer + 16 MiB)", AtMost(1.0), Worst(Group::is_timed, peak_to_allowance)),
    target("cached: slowdown from 1 thread / no-alloc's", LEVEL, Scaling("cached")),
    target("chunk-reuse: slowdown from 1 thread / no-alloc's", LEVEL, Scaling("chunk-reuse")),
    target("small-program: anonymous MiB", Under(2.0), Memory("small-program", |r| Some(r.get(OURS, ANONYMOUS)? / MIB))),
    target("small-program: threads", AtMost(1.0), Memory("small-program", |r| r.get(OURS, THREADS))),
    target("many-threads: peak / tcmalloc's", AtMost(1.0), Memory("many-threads", |r| r.ratio(OURS, "tcmalloc", PEAK))),
];

const fn target(what: &'static str, limit: Limit, figure: Figure) -> Target {
    Target { what, limit, figure }
}

fn speed_up(row: &Row) -> Option<f64> {
    row.to_best(OURS, SECONDS).map(f64::recip)
}

fn is_default_peer(entrant: &Entrant) -> bool {
    entrant.role == Role::Peer
}

fn speed_up_over_defaults(row: &Row) -> Option<f64> {
    row.ratio(row.best(is_default_peer, SECONDS)?.0, OURS, SECONDS)
}

fn peak_to_fastest(row: &Row) -> Option<f64> {
    row.ratio(OURS, row.best(Entrant::is_peer, SECONDS)?.0, PEAK)
}

fn peak_to_allowance(row: &Row) -> Option<f64> {
    let peers = row.among(is_default_peer, PEAK);
    let peaks: Vec<f64> = peers.iter().map(|peer| peer.1).collect();
    Some(row.get(OURS, PEAK)? / (1.25 * quantile(&peaks, 0.5)? + 16.0 * MIB))
}

impl Figure {
    /// The figure at a setting, with the workload to blame if it is the worst of several. There is
    /// none if the run lacked a workload or an entrant that it needs.
    pub fn at(self, results: &Results, setting: Option<Setting>) -> Option<(f64, Option<&str>)> {
        let value = match (self, setting) {
            (Memory(workload, figure), None) | (Of(workload, figure), Some(_)) => {
                figure(results.row(workload, setting)?)
            }
            (Wide(workload, figure), Some(s)) if (16..=results.cores).contains(&s.threads) => {
                figure(results.row(workload, setting)?)
            }
            (Alone(workload, figure), Some(s)) if s.threads == 1 && results.cores > 1 => {
                figure(results.row(workload, setting)?)
            }
            (Mean(groups, figure), Some(s)) => geometric_mean(&results.rows(s, groups), figure),
            (Worst(groups, figure), Some(s)) => {
                let rows = results.rows(s, groups).into_iter();
                let figures = rows.filter_map(|r| Some((figure(r)?, Some(r.workload.as_str()))));
                return figures.max_by(|a, b| a.0.total_cmp(&b.0));
            }
            (Scaling(workload), Some(s)) if (2..=results.cores).contains(&s.threads) => {
                let slowdown = |workload, entrant| {
                    let time = |s| results.row(workload, Some(s))?.get(entrant, SECONDS);
                    Some(time(s)? / time(Setting { threads: 1, ..s })?)
                };
                Some(slowdown(workload, OURS)? / slowdown("cached", "no-alloc")?)
            }
            _ => None,
        };
        Some((value?, None))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::tests::{SETTING, row};

    fn verdict(what: &str, rows: Vec<Row>) -> Option<(bool, Option<String>)> {
        let results = Results { machine: String::new(), cores: 2, runs: 1, rows };
        let target = TARGETS.iter().find(|t| t.what.starts_with(what)).unwrap();
        let (value, blamed) = target.figure.at(&results, Some(SETTING))?;
        Some((target.limit.allows(value), blamed.map(String::from)))
    }

    #[test]
    fn a_speed_up_is_met_missed_or_not_measured() {
        let with = |times: &[_]| verdict("growing: the same", vec![row("growing", times)]);
        assert_eq!(with(&[(OURS, 1.0), ("glibc", 1.4)]), Some((true, None)));
        assert_eq!(with(&[(OURS, 1.0), ("glibc", 1.2)]), Some((false, None)));
        assert_eq!(with(&[(OURS, 1.0)]), None);
    }

    #[test]
    fn the_worst_general_workload_is_named() {
        let times = [("trees", 0.5), ("json", 1.1), ("chunks", 9.0)];
        let rows = times.map(|(name, time)| row(name, &[(OURS, time), ("glibc", 1.0)]));
        let expected = Some((false, Some("json".into())));
        assert_eq!(verdict("general: worst", rows.into()), expected);
    }

    #[test]
    fn two_cores_say_nothing_of_sixteen() {
        let rows = vec![row("chunks", &[(OURS, 1.0), ("glibc", 9.0)])];
        assert_eq!(verdict("chunks: the same on 16", rows), None);
    }
}
