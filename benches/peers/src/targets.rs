//! What numaheap aims for, each as a figure of one run and a limit on it.

use std::fmt;

use crate::catalog::{Group, OURS, RELEASED, default_peers, peers};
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
    /// The geometric mean over the workloads, timed or not, in which glibc holds over 64 MiB.
    Heavy(OfRow),
    /// The highest over groups of workloads.
    Worst(fn(Group) -> bool, OfRow),
    /// How much more an operation of this workload slows, from one thread to several with a core
    /// each, than the loop that does not allocate.
    Scaling(&'static str),
}
use Figure::*;

/// "Level" and "as well as" allow for the noise between runs.
const LEVEL: Limit = AtMost(1.05);

/// For a gigabyte, whose first part and whose samples are on small pages.
const FEW_FAULTS: Limit = Under(8000.0);

/// MiB above glibc's peak, where glibc holds next to nothing.
const NEAR_GLIBC: Limit = AtMost(48.0);

const MOSTLY: Limit = AtLeast(0.5);

#[rustfmt::skip]
pub const TARGETS: &[Target] = &[
    target("chunks: speed-up over glibc", AtLeast(5.0), Of("chunks", |r| r.ratio("glibc", OURS, SECONDS))),
    target("chunks: time / the best peer's", LEVEL, Of("chunks", to_best)),
    target("chunks: speed-up over the best peer on 16 or more cores", AtLeast(1.0), Wide("chunks", speed_up)),
    target("chunks: time / the last release's", AtMost(1.1), Of("chunks", |r| r.ratio(OURS, RELEASED, SECONDS))),
    target("chunks: faults", FEW_FAULTS, Of("chunks", |r| r.get(OURS, FAULTS))),
    target("chunks after reserve: time / floor", AtMost(1.1), Of("chunks", |r| r.ratio("reserved", "floor", SECONDS))),
    target("chunks after reserve: faults on chunks", AtMost(0.0), Of("chunks", |r| r.get("reserved", FILL_FAULTS))),
    target("chunks: time / the same with no helper", LEVEL, Of("chunks", |r| r.ratio(OURS, "no-helper", SECONDS))),
    target("paced: time / floor", AtMost(1.25), Alone("paced", |r| r.ratio(OURS, "floor", SECONDS))),
    target("paced: the worker's faults", FEW_FAULTS, Alone("paced", |r| r.get(OURS, WORKER_FAULTS))),
    target("taken-first: share in huge pages", MOSTLY, Of("taken-first", |r| r.get(OURS, HUGE_SHARE))),
    target("thin-then-dense: share in huge pages", MOSTLY, Of("thin-then-dense", |r| r.get(OURS, HUGE_SHARE))),
    target("regrow: time / glibc's", Under(1.0), Of("regrow", |r| r.ratio(OURS, "glibc", SECONDS))),
    target("calloc-loop: time / glibc's", AtMost(2.0), Of("calloc-loop", |r| r.ratio(OURS, "glibc", SECONDS))),
    target("chunk-reuse: speed-up over the best peer", AtLeast(3.0), Of("chunk-reuse", speed_up)),
    target("chunk-reuse: speed-up over the best peer, further aim", AtLeast(5.0), Of("chunk-reuse", speed_up)),
    target("growing: speed-up over the best peer", AtLeast(1.0), Of("growing", speed_up)),
    target("growing: speed-up over the best peer, further aim", AtLeast(1.3), Of("growing", speed_up)),
    target("growing: peak / the best peer's", AtMost(1.0), Of("growing", peak_to_best)),
    target("buffers: speed-up over the best default", AtLeast(2.0), Of("buffers", speed_up_over_defaults)),
    target("buffers: speed-up over tuned jemalloc", AtLeast(1.0), Of("buffers", |r| r.ratio("jemalloc-tuned", OURS, SECONDS))),
    target("buffers: peak / tuned jemalloc's", AtMost(1.0), Of("buffers", |r| r.ratio(OURS, "jemalloc-tuned", PEAK))),
    target("small: mean time / mimalloc's", LEVEL, Mean(|g| g == Group::Small, |r| r.ratio(OURS, "mimalloc", SECONDS))),
    target("general: worst time / the best peer's", AtMost(1.05), Worst(Group::is_general, to_best)),
    target("general: mean time / the best peer's", Under(1.0), Mean(Group::is_general, to_best)),
    target("general: mean speed-up over mimalloc", AtLeast(1.2), Mean(Group::is_general, |r| r.ratio("mimalloc", OURS, SECONDS))),
    target("general: mean peak / mimalloc's", AtMost(1.0), Mean(Group::is_general, |r| r.ratio(OURS, "mimalloc", PEAK))),
    target("worst peak / (1.25 × median peer + 16 MiB)", AtMost(1.0), Worst(Group::is_timed, peak_to_allowance)),
    target("cached: slowdown from 1 thread / no-alloc's", LEVEL, Scaling("cached")),
    target("chunk-reuse: slowdown from 1 thread / no-alloc's", LEVEL, Scaling("chunk-reuse")),
    target("small-program: anonymous MiB", Under(2.0), Memory("small-program", |r| Some(r.get(OURS, ANONYMOUS)? / MIB))),
    target("small-program: threads", AtMost(1.0), Memory("small-program", |r| r.get(OURS, THREADS))),
    target("many-threads: peak / tcmalloc's", AtMost(1.0), Memory("many-threads", |r| r.ratio(OURS, "tcmalloc", PEAK))),
    target("untouched: peak MiB above glibc's", NEAR_GLIBC, Memory("untouched", above_glibc)),
    target("untouched-later: peak MiB above glibc's", NEAR_GLIBC, Memory("untouched-later", above_glibc)),
    target("zeroed-arrays: peak MiB above glibc's", NEAR_GLIBC, Memory("zeroed-arrays", above_glibc)),
    target("sparse-table: peak MiB above glibc's", NEAR_GLIBC, Memory("sparse-table", above_glibc)),
    target("dense-then-thin: peak MiB above glibc's", AtMost(128.0), Memory("dense-then-thin", above_glibc)),
    target("fiber-stacks: peak / (1.1 × glibc's + 16 MiB)", AtMost(1.0), Memory("fiber-stacks", |r| beside_glibc(r, PEAK))),
    target("aligned-gaps: peak / (1.1 × glibc's + 16 MiB)", AtMost(1.0), Memory("aligned-gaps", |r| beside_glibc(r, PEAK))),
    target("survivors: resident / (1.1 × glibc's + 16 MiB)", AtMost(1.0), Memory("survivors", |r| beside_glibc(r, RESIDENT))),
    target("aged: peak / (1.1 × glibc's + 16 MiB)", AtMost(1.0), Of("aged", |r| beside_glibc(r, PEAK))),
    target("medium-churn: peak / (1.1 × glibc's + 16 MiB)", AtMost(1.0), Of("medium-churn", |r| beside_glibc(r, PEAK))),
    target("work over 64 MiB: mean peak / glibc's", AtMost(1.0), Heavy(|r| r.ratio(OURS, "glibc", PEAK))),
    target("work over 64 MiB: mean peak / jemalloc's", AtMost(1.0), Heavy(|r| r.ratio(OURS, "jemalloc", PEAK))),
];

const fn target(what: &'static str, limit: Limit, figure: Figure) -> Target {
    Target { what, limit, figure }
}

fn to_best(row: &Row) -> Option<f64> {
    row.to_best(OURS, peers())
}

fn speed_up(row: &Row) -> Option<f64> {
    to_best(row).map(f64::recip)
}

fn speed_up_over_defaults(row: &Row) -> Option<f64> {
    row.to_best(OURS, default_peers()).map(f64::recip)
}

fn peak_to_best(row: &Row) -> Option<f64> {
    row.ratio(OURS, row.best_peer(OURS, peers())?, PEAK)
}

fn peak_to_allowance(row: &Row) -> Option<f64> {
    let peaks = Vec::from_iter(default_peers().filter_map(|peer| row.get(peer, PEAK)));
    Some(row.get(OURS, PEAK)? / (1.25 * quantile(&peaks, 0.5)? + 16.0 * MIB))
}

fn above_glibc(row: &Row) -> Option<f64> {
    Some(row.excess(OURS, "glibc", PEAK)? / MIB)
}

fn beside_glibc(row: &Row, figure: &str) -> Option<f64> {
    Some(row.get(OURS, figure)? / (1.1 * row.get("glibc", figure)? + 16.0 * MIB))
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
            (Heavy(figure), Some(_)) => {
                let rows =
                    results.rows.iter().filter(|r| r.setting.is_none() || r.setting == setting);
                let heavy = rows.filter(|row| row.get("glibc", PEAK) > Some(64.0 * MIB));
                geometric_mean(&Vec::from_iter(heavy), figure)
            }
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
    use crate::results::tests::{SETTING, results, row};

    fn verdict(what: &str, rows: Vec<Row>) -> Option<(bool, Option<String>)> {
        let results = results(rows);
        let target = TARGETS.iter().find(|t| t.what.starts_with(what)).unwrap();
        let (value, blamed) = target.figure.at(&results, Some(SETTING))?;
        Some((target.limit.allows(value), blamed.map(String::from)))
    }

    #[test]
    fn a_speed_up_is_met_missed_or_not_measured() {
        let with = |times: &[_]| {
            verdict("growing: speed-up over the best peer, further", vec![row("growing", times)])
        };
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

    fn peaks(workload: &str, setting: Option<Setting>, ours: f64, glibc: f64) -> Row {
        let mut row = Row::new(workload, setting);
        row.add(OURS, [(PEAK.into(), ours * MIB)]);
        row.add("glibc", [(PEAK.into(), glibc * MIB)]);
        row
    }

    #[test]
    fn memory_is_judged_beside_glibc() {
        let met =
            |ours| verdict("aged", vec![peaks("aged", Some(SETTING), ours, 100.0)]).unwrap().0;
        assert!(met(125.0) && !met(127.0));
    }

    #[test]
    fn the_mean_peak_takes_in_memory_alone_and_leaves_out_small_heaps() {
        let met = |stacks| {
            let rows = vec![
                peaks("aged", Some(SETTING), 200.0, 100.0),
                peaks("trees", Some(SETTING), 600.0, 60.0),
                peaks("fiber-stacks", None, stacks, 200.0),
            ];
            verdict("work over 64 MiB: mean peak / glibc", rows).unwrap().0
        };
        assert!(met(99.0) && !met(101.0));
    }

    #[test]
    fn two_cores_say_nothing_of_sixteen() {
        let rows = vec![row("chunks", &[(OURS, 1.0), ("glibc", 9.0)])];
        assert_eq!(verdict("chunks: speed-up over the best peer on 16", rows), None);
    }
}
