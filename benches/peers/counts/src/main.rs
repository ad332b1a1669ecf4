//! Prints the table of counts, or with `SCENARIO THREADS` one line's figures as JSON.

use std::{env, panic, process};

use counts::{Counts, LOCKS, MAX_THREADS, NANOSECONDS, SCENARIOS, WAITS, calls};

const THREADS: [usize; 4] = [2, 16, 64, 256];

fn main() {
    // The other threads would wait for ever for one that has panicked.
    panic::set_hook(Box::new(|panic| {
        eprintln!("{panic}");
        process::exit(1);
    }));
    match &Vec::from_iter(env::args().skip(1))[..] {
        [] => print_table(),
        [name, threads] => {
            let scenario = SCENARIOS.iter().find(|it| it.0.eq_ignore_ascii_case(name));
            let threads =
                threads.parse().ok().filter(|n| n % 2 == 0 && (2..=MAX_THREADS).contains(n));
            let (scenario, threads) = scenario.zip(threads).unwrap_or_else(|| refuse());
            println!("{}", serde_json::json!(counts::run(scenario, threads)));
        }
        _ => refuse(),
    }
}

fn refuse() -> ! {
    eprintln!("arguments: [SCENARIO THREADS], with an even number of threads up to {MAX_THREADS}");
    eprintln!("scenarios: {}", Vec::from_iter(SCENARIOS.iter().map(|it| it.0)).join(", "));
    process::exit(2);
}

fn print_table() {
    let program = env::current_exe().expect("/proc is mounted");
    print_line(["scenario", "threads", "locks", "waited", "calls", "CPU ns", "calls by kind"]);
    print_line(["---", "--:", "--:", "--:", "--:", "--:", "---"]);
    for &(name, _) in SCENARIOS {
        for threads in THREADS {
            let [locks, waits, calls, time, kinds] = match counts::measure(&program, name, threads)
            {
                Some(counts) => cells(&counts),
                None => ["", "", "", "", "not run: too little memory"].map(String::from),
            };
            print_line([name, &threads.to_string(), &locks, &waits, &calls, &time, &kinds]);
        }
    }
}

fn print_line([name, threads, locks, waits, calls, time, kinds]: [&str; 7]) {
    println!(
        "| {name:22} | {threads:>7} | {locks:>9} | {waits:>9} | {calls:>9} | {time:>6} | {kinds} |"
    );
}

fn cells(counts: &Counts) -> [String; 5] {
    let mut kinds = Vec::from_iter(calls(counts).filter(|kind| kind.1 > 0.0));
    kinds.sort_by(|a, b| b.1.total_cmp(&a.1));
    let named = kinds.iter().map(|&(name, count)| format!("{name} {}", short(count)));
    [
        short(counts[LOCKS]),
        short(counts[WAITS]),
        short(kinds.iter().map(|kind| kind.1).sum()),
        format!("{:.0}", counts[NANOSECONDS]),
        Vec::from_iter(named).join(", "),
    ]
}

/// Two significant digits.
fn short(count: f64) -> String {
    if count == 0.0 {
        return "0".into();
    }
    format!("{count:.*}", (1.0 - count.log10().floor()) as usize)
}
