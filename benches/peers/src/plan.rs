//! Turns a selection into contests, and runs them.

use std::collections::{BTreeMap, BTreeSet};
use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};

use crate::catalog::{ENTRANTS, Entrant, Group, OURS, WORKLOADS, Workload};
use crate::job::{Job, Killed, Sample};
use crate::machine;
use crate::programs::{Lto, Program};
use crate::results::{P999, Row, Setting, title};

/// One workload at one setting, and those who run it.
pub struct Contest {
    workload: &'static Workload,
    /// None where only memory is measured.
    setting: Option<Setting>,
    lto: Lto,
    entrants: Vec<&'static Entrant>,
    /// Whether a second pass times single calls.
    latency: bool,
}

/// Every timed workload at every setting, and then those that measure memory, once each.
pub fn contests(
    workloads: &[&'static Workload],
    entrants: &[&'static Entrant],
    settings: &BTreeSet<Setting>,
    latency: bool,
) -> Vec<Contest> {
    let first_lto = settings.first().map_or(Lto::Off, |setting| setting.lto);
    let mut contests = Vec::new();
    for setting in settings.iter().copied().map(Some).chain([None]) {
        for &workload in workloads {
            let timed = workload.group.is_timed();
            let fits = setting.map_or(!timed, |s| timed && s.threads >= workload.min_threads);
            let mut entrants = entrants.to_vec();
            entrants.retain(|entrant| entrant.runs(workload).is_some());
            if fits && !entrants.is_empty() {
                contests.push(Contest {
                    workload,
                    setting,
                    lto: setting.map_or(first_lto, |setting| setting.lto),
                    entrants,
                    latency: latency && timed,
                });
            }
        }
    }
    contests
}

/// The set that the manual gives: every workload with a thread on each core, and on one thread
/// those whose targets need it. `paced` needs a core to spare, so it runs on one thread alone.
pub fn for_the_manual() -> Vec<Contest> {
    let entrants = Vec::from_iter(ENTRANTS.iter().filter(|entrant| entrant.name != "profiled"));
    let on = |threads| Setting { lto: Lto::Off, threads };
    let settings = [on(1), on(machine::cores())].into();
    let mut all = contests(&Vec::from_iter(WORKLOADS), &entrants, &settings, false);
    all.retain(|contest| match (contest.workload.name, contest.setting) {
        ("chunks" | "chunk-reuse" | "cached", _) | (_, None) => true,
        ("paced", Some(setting)) => setting.threads == 1,
        (_, Some(setting)) => setting.threads == machine::cores(),
    });
    all
}

/// How often each entrant runs in a contest.
#[derive(Clone, Copy)]
pub struct Rounds {
    pub most: usize,
    /// The seconds that an entrant other than numaheap may take, once it has run twice.
    pub budget: Option<f64>,
}

impl Rounds {
    /// Whether runs that took these seconds have used up the budget. Each counts as the quickest, so
    /// that a stall of the machine does not leave a fast entrant with a slow sample alone.
    fn are_spent(self, runs: &[f64]) -> bool {
        let quickest = runs.iter().copied().fold(f64::INFINITY, f64::min);
        runs.len() >= 2 && self.budget.is_some_and(|budget| quickest * runs.len() as f64 >= budget)
    }
}

impl Contest {
    pub fn title(&self) -> String {
        title(self.workload.name, self.setting)
    }

    /// The programs that must be built first.
    pub fn programs(&self) -> impl Iterator<Item = Program> {
        let passes = |entrant| [false, self.latency].map(|latency| self.program(entrant, latency));
        self.entrants.iter().copied().flat_map(passes)
    }

    fn program(&self, entrant: &Entrant, latency: bool) -> Program {
        Program {
            allocator: entrant.allocator,
            binary: self.workload.program(),
            lto: self.lto,
            latency,
        }
    }

    fn job(&self, entrant: &Entrant, latency: bool) -> Job {
        let name = entrant.runs(self.workload);
        let threads = self.setting.map(|setting| setting.threads.to_string());
        let env = entrant.env.iter();
        Job {
            program: self.program(entrant, latency).path(),
            args: name.into_iter().chain(threads).collect(),
            env: env.map(|&(k, v)| (k.into(), v.into())).collect(),
        }
    }

    /// Runs the rounds, and fails if any two checksums differ.
    pub fn run(&self, rounds: Rounds) -> Result<Row> {
        let mut samples = match self.workload.group {
            Group::Idle => self.side_by_side()?,
            _ => self.in_turns(rounds, false)?,
        };
        if self.latency {
            for (entrant, mut sample) in self.in_turns(rounds, true)? {
                sample.figures.retain(|name, _| name == P999);
                samples.push((entrant, sample));
            }
        }
        let mut row = Row::new(self.workload.name, self.setting);
        let (first, expected) = (samples[0].0, samples[0].1.checksum.clone());
        for (entrant, Sample { checksum, figures }) in samples {
            let (job, other) = (self.job(entrant, false), self.job(first, false));
            ensure!(
                checksum == expected,
                "checksums differ: {checksum} from `{job}`, {expected} from `{other}`"
            );
            row.add(entrant.name, figures);
        }
        Ok(row)
    }

    /// One entrant at a time, each round starting with the next, so that a slow spell of the
    /// machine falls on all of them alike. A peer that hangs or crashes drops out.
    fn in_turns(&self, rounds: Rounds, latency: bool) -> Result<Vec<(&'static Entrant, Sample)>> {
        let threads = self.setting.map_or(1, |setting| setting.threads);
        let bytes = self.workload.bytes_needed(threads.min(machine::cores()));
        let mut order = self.entrants.clone();
        let mut samples = Vec::new();
        let mut durations = BTreeMap::new();
        for _ in 0..rounds.most {
            for entrant in order.clone() {
                let runs: &mut Vec<_> = durations.entry(entrant.name).or_default();
                if entrant.name != OURS && rounds.are_spent(runs) {
                    continue;
                }
                machine::warm(bytes)?;
                let start = Instant::now();
                match self.job(entrant, latency).run() {
                    Err(error) if error.is::<Killed>() && entrant.is_peer() && order.len() > 1 => {
                        eprintln!("{} drops out: {error}", entrant.name);
                        order.retain(|other| other.name != entrant.name);
                    }
                    sample => samples.push((entrant, sample?)),
                }
                runs.push(start.elapsed().as_secs_f64());
            }
            order.rotate_left(1);
        }
        Ok(samples)
    }

    /// As many entrants at once as fit in half of the memory.
    fn side_by_side(&self) -> Result<Vec<(&'static Entrant, Sample)>> {
        let fitting = machine::spare_memory()? / self.workload.bytes_needed(1);
        ensure!(fitting > 0, "too little memory for {}", self.title());
        let mut samples = Vec::new();
        for wave in self.entrants.chunks(fitting.div_ceil(2)) {
            samples.extend(thread::scope(|scope| {
                let start =
                    |&entrant| scope.spawn(move || Ok((entrant, self.job(entrant, false).run()?)));
                let running: Vec<_> = wave.iter().map(start).collect();
                Vec::from_iter(running.into_iter().map(|job| job.join().unwrap()))
            }));
        }
        samples.into_iter().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_entrant_runs_out_of_time_and_a_stalled_one_does_not() {
        let rounds = Rounds { most: 5, budget: Some(1.0) };
        assert!(rounds.are_spent(&[0.6, 0.5]));
        assert!(!rounds.are_spent(&[9.0]) && !rounds.are_spent(&[9.0, 0.1, 0.1]));
        assert!(!Rounds { budget: None, ..rounds }.are_spent(&[9.0, 9.0]));
    }
}
