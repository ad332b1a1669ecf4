//! How entrants take turns on a workload.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::{Result, ensure};

use crate::job::{Killed, Sample};
use crate::machine;
use crate::results::Row;

/// A run of this many seconds is slow, and no stall of the machine.
const SLOW: f64 = 3.0;

/// How often each entrant runs in a contest.
#[derive(Clone, Copy)]
pub struct Rounds {
    pub most: usize,
    /// The seconds after which a peer stops.
    pub budget: Option<f64>,
}

impl Rounds {
    /// Whether runs that took these seconds have used up the budget. Each counts as the quickest, so
    /// that a stall of the machine does not leave a fast entrant with a slow sample alone.
    fn are_spent(self, runs: &[f64]) -> bool {
        let quickest = runs.iter().copied().reduce(f64::min).unwrap_or(0.0);
        let is_known = runs.len() >= 2 || quickest >= SLOW;
        is_known && self.budget.is_some_and(|budget| quickest * runs.len() as f64 >= budget)
    }

    /// Runs one entrant at a time, each round starting with the next, so that a slow spell of the
    /// machine falls on all of them alike. A peer that hangs or crashes drops out. Before each run,
    /// `bytes` of memory are warmed.
    pub fn run(
        self,
        mut order: Vec<&'static str>,
        is_peer: impl Fn(&str) -> bool,
        bytes: usize,
        run: impl Fn(&str) -> Result<Sample>,
    ) -> Result<Vec<(&'static str, Sample)>> {
        let mut samples = Vec::new();
        let mut durations = BTreeMap::new();
        for _ in 0..self.most {
            for entrant in order.clone() {
                let runs: &mut Vec<_> = durations.entry(entrant).or_default();
                if is_peer(entrant) && self.are_spent(runs) {
                    continue;
                }
                if bytes > 0 {
                    machine::warm(bytes)?;
                }
                let start = Instant::now();
                match run(entrant) {
                    Err(error) if error.is::<Killed>() && is_peer(entrant) && order.len() > 1 => {
                        eprintln!("{entrant} drops out: {error}");
                        order.retain(|&other| other != entrant);
                    }
                    sample => samples.push((entrant, sample?)),
                }
                runs.push(start.elapsed().as_secs_f64());
            }
            order.rotate_left(1);
        }
        Ok(samples)
    }
}

/// Enters the samples in a row. Fails if any two checksums differ.
pub fn record(mut row: Row, samples: Vec<(&str, Sample)>) -> Result<Row> {
    let mut first = None;
    for (entrant, Sample { checksum, figures }) in samples {
        let (other, expected) = first.get_or_insert_with(|| (entrant, checksum.clone()));
        ensure!(
            checksum == *expected,
            "checksums differ in {}: {checksum} on {entrant}, {expected} on {other}",
            row.title()
        );
        row.add(entrant, figures);
    }
    Ok(row)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_entrant_runs_out_of_time_and_a_stalled_one_does_not() {
        let rounds = Rounds { most: 5, budget: Some(1.0) };
        assert!(rounds.are_spent(&[0.6, 0.5]) && rounds.are_spent(&[9.0]));
        assert!(!rounds.are_spent(&[2.0]) && !rounds.are_spent(&[2.0, 0.1, 0.1]));
        assert!(!Rounds { budget: None, ..rounds }.are_spent(&[9.0, 9.0]));
    }

    #[test]
    fn checksums_must_agree() {
        let agree = |checksums: [&str; 2]| {
            let sample = |it: &str| ("glibc", Sample { checksum: it.into(), figures: [].into() });
            record(Row::new("trees", None), checksums.map(sample).into()).is_ok()
        };
        assert!(agree(["a", "a"]) && !agree(["a", "b"]));
    }
}
