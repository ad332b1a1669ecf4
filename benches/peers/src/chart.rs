//! The chart: a line for each workload, and on it a mark for each allocator's time over the best
//! peer's.

use std::fmt::{self, Write};

use crate::catalog::{ENTRANTS, Entrant, OURS, Role, WORKLOADS, peers};
use crate::report::ratio;
use crate::results::{Results, Row, SECONDS, Setting};

const WIDTH: f64 = 920.0;
const LINE: f64 = 24.0;
const TOP: f64 = 104.0;
const LEFT: f64 = 270.0;
const RIGHT: f64 = 830.0;

/// The axis is logarithmic, and ends at this ratio so that close races stay legible.
const SLOWEST: f64 = 16.0;

/// Okabe and Ito's colours, which colour-blind readers can tell apart. Tuned peers are hollow.
const COLOURS: [(&str, &str); 7] = [
    (OURS, "#000000"),
    ("glibc", "#999999"),
    ("jemalloc", "#0072b2"),
    ("mimalloc", "#d55e00"),
    ("snmalloc", "#009e73"),
    ("rpmalloc", "#cc79a7"),
    ("tcmalloc", "#e69f00"),
];

/// Draws the setting nearest to a thread on each core, with LTO if that was run. There is nothing to
/// draw unless a peer was timed.
pub fn svg(results: &Results) -> Option<String> {
    let settings = results.settings().into_iter().rev();
    let setting = settings.min_by_key(|setting| setting.threads.abs_diff(results.cores))?;
    let lines: Vec<_> = WORKLOADS
        .iter()
        .filter_map(|w| Some((w.about, results.row(w.name, Some(setting))?)))
        .filter(|(_, row)| row.best_peer(peers(), SECONDS).is_some())
        .collect();
    let ours = lines.iter().filter_map(|(_, r)| r.to_best(OURS, peers(), SECONDS));
    let mut chart =
        Chart { svg: String::new(), first_tick: ours.fold(0.5, f64::min).log2().floor() as i32 };
    chart.draw(results, setting, &lines).ok()?;
    (!lines.is_empty()).then_some(chart.svg)
}

struct Chart {
    svg: String,
    /// The axis starts at two to this power.
    first_tick: i32,
}

impl Chart {
    fn draw(&mut self, results: &Results, setting: Setting, lines: &[(&str, &Row)]) -> fmt::Result {
        let bottom = TOP + LINE * lines.len() as f64;
        let height = bottom + 54.0;
        writeln!(
            self.svg,
            r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="12" fill="#222">
<rect width="100%" height="100%" fill="#fff"/>"##
        )?;
        let title = "Time over the best peer's: further left is faster";
        self.text(16.0, 28.0, r#"font-size="16" font-weight="bold""#, title)?;
        let method = format!("{setting}; medians of up to {} interleaved rounds", results.runs);
        self.text(16.0, 48.0, "", &method)?;
        self.text(16.0, height - 12.0, r#"font-size="10""#, &results.machine)?;

        let drawn =
            |e: &&Entrant| (e.is_peer() || e.name == OURS) && lines.iter().any(|l| l.1.has(e.name));
        let entrants: Vec<_> = ENTRANTS.iter().filter(drawn).collect();
        let mut x = 22.0;
        for entrant in &entrants {
            self.mark(entrant, x, 72.0)?;
            self.text(x + 11.0, 76.0, "", entrant.name)?;
            x += 36.0 + 7.0 * entrant.name.len() as f64;
        }
        self.axis(bottom)?;
        if entrants.iter().any(|entrant| entrant.name == OURS) {
            self.text(WIDTH - 16.0, TOP - 4.0, r#"text-anchor="end""#, OURS)?;
        }
        for (index, &(about, row)) in lines.iter().enumerate() {
            self.workload(about, row, &entrants, TOP + LINE * (index as f64 + 0.5))?;
        }
        writeln!(self.svg, "</svg>")
    }

    fn axis(&mut self, bottom: f64) -> fmt::Result {
        for power in self.first_tick..=SLOWEST.log2() as i32 {
            let value = 2f64.powi(power);
            let x = self.x(value);
            let colour = if power == 0 { "#555" } else { "#ddd" };
            self.path(&format!("M{x:.1} {TOP}V{bottom}"), colour)?;
            let label = match power {
                ..0 => format!("1/{}", value.recip()),
                _ if value == SLOWEST => format!("≥ {value}×"),
                _ => format!("{value}×"),
            };
            self.text(x, bottom + 16.0, r#"text-anchor="middle""#, &label)?;
        }
        Ok(())
    }

    fn workload(&mut self, about: &str, row: &Row, entrants: &[&Entrant], y: f64) -> fmt::Result {
        self.path(&format!("M{LEFT} {y}H{RIGHT}"), "#eee")?;
        self.text(LEFT - 14.0, y + 4.0, r#"text-anchor="end""#, about)?;
        // Backwards, so that numaheap's mark lies on top.
        for entrant in entrants.iter().rev() {
            if let Some(value) = row.to_best(entrant.name, peers(), SECONDS) {
                self.mark(entrant, self.x(value), y)?;
            }
        }
        let Some(ours) = row.to_best(OURS, peers(), SECONDS) else {
            return Ok(());
        };
        let style = r#"text-anchor="end" font-weight="bold""#;
        self.text(WIDTH - 16.0, y + 4.0, style, &(ratio(ours) + "×"))
    }

    fn x(&self, ratio: f64) -> f64 {
        let first = f64::from(self.first_tick);
        LEFT + (RIGHT - LEFT) * (ratio.min(SLOWEST).log2() - first) / (SLOWEST.log2() - first)
    }

    fn mark(&mut self, entrant: &Entrant, x: f64, y: f64) -> fmt::Result {
        let colour = COLOURS.iter().find(|c| c.0 == entrant.allocator);
        let colour = colour.map_or("#56b4e9", |c| c.1);
        let circle = format!(r#"circle cx="{x:.1}" cy="{y}" r="4.5""#);
        let shape = match entrant.role {
            Role::Ours => format!(r#"path d="M{x:.1} {y}m0-8l6 8-6 8-6-8z" fill="{colour}""#),
            Role::Tuned => format!(r#"{circle} fill="none" stroke="{colour}" stroke-width="2""#),
            _ => format!(r#"{circle} fill="{colour}" fill-opacity="0.85""#),
        };
        writeln!(self.svg, "<{shape}/>")
    }

    fn path(&mut self, path: &str, colour: &str) -> fmt::Result {
        writeln!(self.svg, r#"<path d="{path}" stroke="{colour}"/>"#)
    }

    fn text(&mut self, x: f64, y: f64, style: &str, text: &str) -> fmt::Result {
        let text = text.replace('&', "&amp;").replace('<', "&lt;");
        let text = text.replace('>', "&gt;").replace(char::is_control, " ");
        writeln!(self.svg, r#"<text x="{x:.1}" y="{y}" {style}>{text}</text>"#)
    }
}
