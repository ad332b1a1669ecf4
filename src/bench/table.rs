//! Results as text.

use std::fmt;

use super::{Method, Outcome};

/// The width of the first column, unless a peer's name is longer.
const METHOD_WIDTH: usize = 22;

/// A line for each method, under a header, and then a line for each doubt about the times.
pub fn table(outcomes: &[Outcome]) -> String {
    let width = outcomes.iter().map(|it| it.method.label().len()).fold(METHOD_WIDTH, usize::max);
    let line = |[method, time, range, ratio, faults, peak, huge, local]: [&str; 8]| {
        format!(
            "  {method:<width$} {time:>7} {range:>14} {ratio:>8} {faults:>8} {peak:>9} {huge:>5} {local:>6}\n"
        )
    };
    let floor = outcomes.iter().find(|it| it.method == Method::Floor);
    let mut text =
        line(["method", "ms", "range", "x floor", "faults", "peak MiB", "huge", "local"]);
    for outcome in outcomes {
        let (median, (fastest, slowest)) = (outcome.median(), outcome.spread());
        let times_floor = floor.map(|floor| median.millis / floor.median().millis);
        text += &line([
            outcome.method.label(),
            &format!("{:.1}", median.millis),
            &format!("{fastest:.1}-{slowest:.1}"),
            &times_floor.map_or("-".into(), |ratio| format!("{ratio:.2}")),
            &median.faults.to_string(),
            &(median.peak).map_or("-".into(), |peak| (peak >> 20).to_string()),
            &percent(median.huge),
            &percent(median.local),
        ]);
    }
    text.extend(doubts(outcomes).iter().map(|doubt| format!("  warning: {doubt}\n")));
    text
}

/// What the spread of the runs forbids a reader to conclude.
fn doubts(outcomes: &[Outcome]) -> Vec<String> {
    let noisy = |it: &Outcome| {
        let (label, factor) = (it.method.label(), it.noise()?);
        Some(format!("the runs of \"{label}\" differ {factor:.1}-fold, so its time means little"))
    };
    let mut doubts = Vec::from_iter(outcomes.iter().filter_map(noisy));
    let ours = outcomes.iter().find(|it| it.method == Method::Cold);
    let rivals = outcomes.iter().filter(|it| {
        matches!(it.method, Method::System | Method::Preloaded(_))
            && ours.is_some_and(|ours| ours.is_level_with(it))
    });
    doubts.extend(rivals.map(|it| {
        format!("the runs of numaheap and \"{}\" overlap, so neither is ahead", it.method.label())
    }));
    doubts
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn percent(share: Option<f64>) -> String {
    share.map_or("-".into(), |share| format!("{:.0}%", share * 100.0))
}

/// Bytes in the largest unit that leaves a whole part: `8 MiB`, `1.5 GiB`.
#[derive(Clone, Copy)]
pub struct Size(pub usize);

impl fmt::Display for Size {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let power = self.0.max(1).ilog2() / 10;
        let unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize];
        let tenths = (self.0 as f64 / 1024_f64.powi(power as i32) * 10.0).round();
        write!(out, "{} {unit}", tenths / 10.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::Sample;

    fn warnings(system: &[f64], ours: &[f64]) -> Vec<String> {
        let sample = |&millis| Sample { millis, faults: 0, peak: None, huge: None, local: None };
        let outcomes = [(Method::System, system), (Method::Cold, ours)]
            .map(|(method, times)| Outcome { method, samples: times.iter().map(sample).collect() });
        let text = table(&outcomes);
        text.lines().filter_map(|line| Some(line.strip_prefix("  warning: ")?.into())).collect()
    }

    #[test]
    fn runs_that_lie_far_apart_get_a_warning() {
        assert_eq!(warnings(&[100.0, 149.0, 120.0], &[10.0, 11.0, 12.0]), [""; 0]);
        assert_eq!(
            warnings(&[100.0, 110.0, 120.0], &[10.0, 40.0, 12.0]),
            ["the runs of \"numaheap, cold\" differ 4.0-fold, so its time means little"]
        );
    }

    #[test]
    fn one_stray_run_in_ten_is_chance_and_two_are_not() {
        let mut times = [10.0; 10];
        times[3] = 500.0;
        assert_eq!(warnings(&[100.0; 10], &times), [""; 0]);
        times[7] = 50.0;
        assert_eq!(warnings(&[100.0; 10], &times).len(), 1);
    }

    #[test]
    fn a_lead_within_the_spread_is_none() {
        let overlap = "the runs of numaheap and \"system allocator\" overlap, so neither is ahead";
        assert_eq!(warnings(&[100.0, 120.0], &[90.0, 101.0]), [overlap]);
        assert_eq!(warnings(&[90.0, 101.0], &[100.0, 120.0]), [overlap]);
        assert_eq!(warnings(&[90.0, 99.0], &[100.0, 120.0]), [""; 0]);
        assert_eq!(warnings(&[100.0, 120.0], &[90.0, 99.0]), [""; 0]);
    }
}
