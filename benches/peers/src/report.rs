//! The tables that a run prints.

use crate::catalog::{ENTRANTS, Entrant, Group, OURS, Role};
use crate::results::*;
use crate::table::Table;
use crate::targets::{TARGETS, Target};

/// The whole report, as Markdown.
pub fn markdown(results: &Results) -> String {
    let mut tables = Vec::new();
    for setting in results.settings() {
        let rows = results.rows(setting, Group::is_timed);
        let general = results.rows(setting, Group::is_general);
        let title = |what| format!("{what}: {setting}");
        tables.extend([
            times(title("Time over the best peer's"), &rows),
            figures(title("Peak memory in MiB"), &rows, PEAK, mebibytes),
            figures(title("Page faults"), &rows, FAULTS, count),
            figures(title("p99.9 of a call"), &rows, P999, duration),
            means(title("Geometric means"), &general),
        ]);
    }
    tables.extend([references(results), memory(results), verdicts(results)]);
    let tables: String = tables.iter().flatten().map(|t| format!("\n{t}")).collect();
    format!(
        "{}.\nMedians over {} interleaved rounds, with ratios taken within each; ± is half the interquartile range.\n\
         \"General\" is the small, medium and real workloads that were run.\n{}{tables}",
        results.machine,
        results.runs,
        absent_peers(results),
    )
}

/// Warns that "the best peer" is the best of fewer than all.
fn absent_peers(results: &Results) -> String {
    let ran = |entrant: &Entrant| results.rows.iter().any(|row| row.has(entrant.name));
    let absent = ENTRANTS.iter().filter(|e| e.is_peer() && !ran(e));
    match Vec::from_iter(absent.map(|entrant| entrant.name)).join(", ") {
        names if names.is_empty() => names,
        names => format!("Not in this run, and so in no ratio or verdict: {names}.\n"),
    }
}

/// The entrants that have a column: all but the references.
fn allocators() -> impl Iterator<Item = &'static str> {
    let entrants = ENTRANTS.iter().filter(|e| e.is_peer() || e.name == OURS);
    entrants.map(|entrant| entrant.name)
}

/// A line of a table: its labels, then a cell for each allocator.
fn line(labels: &[&str], cell: impl Fn(&str) -> Option<String>) -> Vec<String> {
    let cells = allocators().map(|name| cell(name).unwrap_or_default());
    labels.iter().map(|&l| l.into()).chain(cells).collect()
}

fn by_allocator(title: String, labels: &[&str], rows: Vec<Vec<String>>) -> Option<Table> {
    let header = line(labels, |name| Some(name.into()));
    Table { title, header, rows }.pruned(1)
}

fn times(title: String, rows: &[&Row]) -> Option<Table> {
    let ratios = |row: &&Row| {
        let best = row.best(Entrant::is_peer, SECONDS).map(|best| best.1);
        let label = best.map(duration).unwrap_or_default();
        line(&[&row.workload, &label], |name| match row.ratios_to_best(name, SECONDS) {
            Some(ratios) => with_spread(&ratios, ratio),
            None => time(row, name),
        })
    };
    let lines = rows.iter().map(ratios).collect();
    by_allocator(title, &["workload", "best peer"], lines)
}

fn figures(title: String, rows: &[&Row], figure: &str, show: fn(f64) -> String) -> Option<Table> {
    let medians = |row: &&Row| line(&[&row.workload], |name| row.get(name, figure).map(show));
    by_allocator(title, &["workload"], rows.iter().map(medians).collect())
}

fn means(title: String, rows: &[&Row]) -> Option<Table> {
    let mut lines = Vec::new();
    for (what, figure) in [("time", SECONDS), ("peak", PEAK)] {
        lines.push(line(&[&format!("{what} / mimalloc's")], |name| {
            geometric_mean(rows, |row| row.ratio(name, "mimalloc", figure)).map(ratio)
        }));
        lines.push(line(&[&format!("{what} / the best peer's")], |name| {
            geometric_mean(rows, |row| row.to_best(name, figure)).map(ratio)
        }));
    }
    by_allocator(title, &[&format!("general ({})", rows.len())], lines)
}

fn references(results: &Results) -> Option<Table> {
    let mut rows = Vec::new();
    for entrant in ENTRANTS.iter().filter(|e| matches!(e.role, Role::Reference { .. })) {
        rows.extend(results.rows.iter().filter(|row| row.has(entrant.name)).map(|row| {
            let figure = |name, show: fn(f64) -> String| row.get(entrant.name, name).map(show);
            let setting = row.setting.map(|setting| format!(", {setting}")).unwrap_or_default();
            let cells = [
                Some(format!("{}: {}{setting}", entrant.name, row.workload)),
                time(row, entrant.name),
                row.ratio(entrant.name, OURS, SECONDS).map(ratio),
                figure(FAULTS, count),
                figure(PEAK, mebibytes),
            ];
            cells.map(Option::unwrap_or_default).into()
        }));
    }
    let header = ["reference", "time", "over numaheap's", "faults", "peak MiB"];
    Table { title: "References".into(), header: header.map(String::from).into(), rows }.pruned(1)
}

fn memory(results: &Results) -> Option<Table> {
    let medians = |workload, what, figure, show: fn(f64) -> String| {
        let cell = |name: &str| results.row(workload, None)?.get(name, figure).map(show);
        line(&[&format!("{workload}: {what}")], cell)
    };
    let lines = vec![
        medians("many-threads", "peak MiB", PEAK, mebibytes),
        medians("small-program", "anonymous MiB", ANONYMOUS, mebibytes),
        medians("small-program", "threads", THREADS, count),
        medians("untouched", "peak MiB", PEAK, mebibytes),
        medians("idle", "resident MiB (one run)", RESIDENT, mebibytes),
    ];
    by_allocator("Memory alone".into(), &["workload"], lines)
}

fn verdicts(results: &Results) -> Option<Table> {
    let settings = Vec::from_iter(results.settings().into_iter().map(Some).chain([None]));
    let verdicts = |target: &Target| {
        let limit = target.limit.to_string();
        let verdict = |&setting| {
            let (value, blamed) = target.figure.at(results, setting)?;
            let blamed = blamed.map(|name| format!(" ({name})")).unwrap_or_default();
            let met = target.limit.allows(value);
            let decimals = if value.fract() == 0.0 { 0 } else { 3 };
            let word = if met { "met" } else { "MISSED" };
            Some(format!("{value:.decimals$}{blamed} {word}"))
        };
        let cells = settings.iter().map(|s| verdict(s).unwrap_or_default());
        Vec::from_iter([target.what.into(), limit].into_iter().chain(cells))
    };
    let name = |setting: &Option<Setting>| setting.map_or("memory alone".into(), |s| s.to_string());
    let labels = ["target", "limit"].map(String::from).into_iter();
    let mut table = Table {
        title: String::new(),
        header: labels.chain(settings.iter().map(name)).collect(),
        rows: TARGETS.iter().map(verdicts).collect(),
    }
    .pruned(2)?;
    let (measured, all) = (table.rows.len(), TARGETS.len());
    table.title = format!("Targets: {measured} of {all} measured in this run");
    Some(table)
}

pub fn time(row: &Row, entrant: &str) -> Option<String> {
    with_spread(row.samples(entrant, SECONDS)?, duration)
}

/// The median of `values`, and half their interquartile range if there is any.
fn with_spread(values: &[f64], show: fn(f64) -> String) -> Option<String> {
    let at = |q| quantile(values, q);
    let percent = 50.0 * (at(0.75)? - at(0.25)?) / at(0.5)?;
    let spread = if percent > 0.0 { format!(" ±{percent:.0}%") } else { String::new() };
    Some(format!("{}{spread:>5}", show(at(0.5)?)))
}

/// Three significant digits, and all of a larger number.
pub fn ratio(value: f64) -> String {
    match value {
        ..9.995 => format!("{value:.2}"),
        ..99.95 => format!("{value:.1}"),
        _ => count(value),
    }
}

pub fn count(value: f64) -> String {
    format!("{value:.0}")
}

pub fn mebibytes(bytes: f64) -> String {
    ratio(bytes / MIB)
}

pub fn duration(seconds: f64) -> String {
    let (scale, unit) = match seconds {
        ..1e-6 => (1e9, "ns"),
        ..1e-3 => (1e6, "µs"),
        ..1.0 => (1e3, "ms"),
        _ => (1.0, "s"),
    };
    format!("{} {unit}", ratio(seconds * scale))
}
