//! Made-up text, and two jobs that index it.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasherDefault, DefaultHasher};

use fastrand::Rng;
use rayon::prelude::*;
use synthetic::{Checksum, Run};

/// The standard map with a fixed key, so that every run frees its entries in the same order.
pub type Map<V> = HashMap<String, V, BuildHasherDefault<DefaultHasher>>;

/// A word of one to four syllables. Short words recur often and long ones seldom, as in prose.
pub fn word(rng: &mut Rng) -> String {
    const SYLLABLES: [&str; 12] =
        ["ka", "ren", "to", "mil", "su", "dra", "ne", "vor", "pi", "lan", "ghost", "ex"];
    let count = rng.usize(1..=4);
    (0..count).map(|_| SYLLABLES[rng.usize(..12)]).collect()
}

/// Up to `max` words.
pub fn sentence(rng: &mut Rng, max: usize) -> String {
    let words: Vec<_> = (0..rng.usize(1..=max)).map(|_| word(rng)).collect();
    words.join(" ")
}

fn lines(count: usize) -> Vec<String> {
    let mut rng = Rng::with_seed(0);
    (0..count).map(|_| sentence(&mut rng, 16)).collect()
}

/// Maps each word to those that follow it, thins the map, and counts pairs in a sorted one.
pub fn maps(run: &mut Run) -> Checksum {
    let (lines, rounds) = (lines(5000), run.share(8));
    let round = |_| {
        let mut followers = Map::<Vec<String>>::default();
        for line in &lines {
            for (word, next) in line.split(' ').zip(line.split(' ').skip(1)) {
                followers.entry(word.into()).or_default().push(next.into());
            }
        }
        followers.retain(|_, words| words.len() > 1);
        let mut pairs = BTreeMap::<String, usize>::new();
        for (word, nexts) in followers {
            for next in nexts {
                *pairs.entry(format!("{word} {next}")).or_default() += 1;
            }
        }
        let weights = pairs.into_iter().map(|(pair, count)| pair.len() * count);
        weights.collect::<Checksum>()
    };
    run.on_each_thread(|_| (0..rounds).map(round).collect())
}

/// Splits lines into terms, builds an inverted index and sorts it, each step on a rayon pool.
pub fn rayon(run: &mut Run) -> Checksum {
    type Index = Map<Vec<usize>>;
    let lines = lines(run.total(20_000));
    let split = |line: &String| line.split(' ').map(str::to_uppercase).collect();
    let add = |mut index: Index, (line, terms): (usize, Vec<String>)| {
        for term in terms {
            index.entry(term).or_default().push(line);
        }
        index
    };
    let merge = |mut index: Index, other: Index| {
        for (term, lines) in other {
            index.entry(term).or_default().extend(lines);
        }
        index
    };
    let round = |_| {
        let terms: Vec<Vec<String>> = lines.par_iter().map(split).collect();
        let parts = terms.into_par_iter().enumerate().fold(Index::default, add);
        let mut index = Vec::from_iter(parts.reduce(Index::default, merge));
        index.par_sort();
        let sums = index.into_iter().map(|(_, lines)| lines.iter().sum::<usize>());
        sums.collect::<Checksum>()
    };
    let pool = rayon::ThreadPoolBuilder::new().num_threads(run.threads);
    let pool = pool.build().unwrap();
    run.timed(|| pool.install(|| (0..3).map(round).collect()))
}
