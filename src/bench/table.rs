//! Results as text.

use std::fmt;

use super::{Method, Outcome};

/// A line for each method, under a header.
pub fn table(outcomes: &[Outcome]) -> String {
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
    text
}

fn line([method, time, range, ratio, faults, peak, huge, local]: [&str; 8]) -> String {
    format!(
        "  {method:<22} {time:>7} {range:>14} {ratio:>8} {faults:>8} {peak:>9} {huge:>5} {local:>6}\n"
    )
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
