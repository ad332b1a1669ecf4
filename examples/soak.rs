//! A soak test: mixed sizes and short-lived threads for as long as you like.
//!
//!     cargo run --release --example soak -- [DURATION] [HEAP]      # by default 1min 256M
//!
//! Each thread takes over a set of blocks from one that has ended, so blocks die on other threads.
//! It replaces or resizes them at random, and checks every word that it gives up. The mix of
//! operations does not depend on `HEAP`, so runs at different sizes can be compared. In a sound
//! heap every column stays level; a damaged block ends the run with a panic.

#[global_allocator]
static HEAP: numaheap::NumaHeap = numaheap::NumaHeap::new();

#[cfg(target_os = "linux")]
fn main() {
    if let Err(reason) = soak::main() {
        eprintln!("soak: {reason}\nusage: soak [DURATION] [HEAP], as in: soak 10min 2.5G");
        std::process::exit(2);
    }
}

#[cfg(not(target_os = "linux"))]
fn main() {
    eprintln!("Nothing to soak: on this system numaheap is the system allocator.");
}

#[cfg(target_os = "linux")]
mod soak {
    use std::time::{Duration, Instant};
    use std::{env, thread};

    use fastrand::Rng;
    use numaheap::internal::options::parse;
    use numaheap::internal::sys::{file, headroom};

    /// A range of sizes in bytes, and how many operations of a thread's life fall in it. Each kind
    /// holds a third of the heap, and the counts give each a like share of the time.
    const KINDS: [(usize, usize, usize); 3] =
        [(16, 1 << 10, 20_000), (1 << 10, 256 << 10, 400), (1 << 20, 12 << 20, 2)];

    /// The least heap in which a thread's set has a few blocks of the largest kind.
    const SMALLEST_SET: usize = 32 << 20;

    /// A run is reported in ten intervals, unless they would be longer than this.
    const LONGEST_INTERVAL: Duration = Duration::from_secs(30);

    pub fn main() -> Result<(), String> {
        let (duration, heap) = arguments()?;
        let cpus = thread::available_parallelism().map_or(1, usize::from);
        let threads = cpus.min(heap / SMALLEST_SET);
        let mut sets: Vec<_> = (0..threads).map(|it| Set::new(it, heap / threads)).collect();
        println!("{threads} threads at a time; memory in MiB; times include writing and checking");
        println!("seconds   threads  operations   ns/op     live  resident  kernel's  per live");

        let (start, interval) = (Instant::now(), (duration / 10).min(LONGEST_INTERVAL));
        let mut due = Duration::ZERO;
        while due < duration {
            due = (due.max(start.elapsed()) + interval).min(duration);
            let tallies: Vec<_> = thread::scope(|scope| {
                let lanes: Vec<_> = (sets.iter_mut())
                    .map(|set| scope.spawn(move || set.churn(|| start.elapsed() >= due)))
                    .collect();
                lanes.into_iter().map(|it| it.join().unwrap()).collect()
            });
            let lives = tallies.iter().map(|tally| tally.0).sum();
            report(start.elapsed(), lives, tallies.iter().map(|it| it.1).sum());
        }
        let blocks = sets.iter().flat_map(|set| set.blocks.iter().flatten());
        blocks.for_each(Block::check);
        println!("Every block kept its contents.");
        Ok(())
    }

    fn arguments() -> Result<(Duration, usize), String> {
        let given = env::args_os().skip(1).map(|it| it.to_string_lossy().into_owned());
        let given: Vec<_> = given.collect();
        let nth =
            |index: usize, default| given.get(index).map_or(default, |it| parse::unquoted(it));
        let (duration, heap) = (nth(0, "1min"), nth(1, "256M"));
        if given.len() > 2 {
            return Err("too many arguments; quote a value that has a space in it".into());
        }
        let duration = (parse::duration(duration).ok())
            .filter(|duration| *duration >= Duration::from_millis(1))
            .ok_or(format!("{duration:?} is not a time such as 30s or 1.5min"))?;
        let bytes = (parse::size(heap).ok())
            .filter(|&bytes| bytes >= SMALLEST_SET)
            .ok_or(format!("{heap:?} is not a size of at least 32M, such as 256M or 2.5G"))?;
        let mut free = usize::MAX;
        headroom::each(|bound| free = free.min(bound.available));
        if bytes > free / 2 {
            return Err(format!("{heap} is over half of the {} MiB that is free", free >> 20));
        }
        Ok((duration, bytes))
    }

    fn report(elapsed: Duration, lives: usize, busy: Duration) {
        let operations = lives * KINDS.iter().map(|kind| kind.2).sum::<usize>();
        let stats = numaheap::stats();
        let kernels = file::sizes(format_args!("/proc/self/status"), ["RssAnon:"]);
        println!(
            "{:>7.1} {lives:>9} {operations:>11} {:>7.0} {:>8} {:>9} {:>9} {:>9.2}",
            elapsed.as_secs_f64(),
            busy.as_nanos() as f64 / operations as f64,
            stats.live >> 20,
            stats.resident >> 20,
            (kernels.and_then(|[bytes]| bytes)).map_or("-".into(), |it| (it >> 20).to_string()),
            stats.resident as f64 / stats.live as f64,
        );
    }

    /// Blocks of each kind, handed from one thread to the next.
    struct Set {
        rng: Rng,
        blocks: [Vec<Block>; KINDS.len()],
    }

    impl Set {
        fn new(seed: usize, bytes: usize) -> Self {
            let mut rng = Rng::with_seed(seed as u64);
            let blocks = KINDS.map(|(least, most, _)| {
                let mean = (most - least) as f64 / (most as f64 / least as f64).ln();
                let count = bytes / KINDS.len() / mean as usize;
                let block = |_| Block::new(rng.u64(..), words(&mut rng, least, most));
                (0..count).map(block).collect()
            });
            Self { rng, blocks }
        }

        /// Starts one thread after another; returns how many, and the time that they worked.
        fn churn(&mut self, is_over: impl Fn() -> bool) -> (usize, Duration) {
            let (mut lives, mut busy) = (0, Duration::ZERO);
            while lives == 0 || !is_over() {
                busy += thread::scope(|scope| scope.spawn(|| self.live()).join().unwrap());
                lives += 1;
            }
            (lives, busy)
        }

        /// One thread's life.
        fn live(&mut self) -> Duration {
            let (start, rng) = (Instant::now(), &mut self.rng);
            for (blocks, (least, most, operations)) in self.blocks.iter_mut().zip(KINDS) {
                for _ in 0..operations {
                    let (index, len) = (rng.usize(..blocks.len()), words(rng, least, most));
                    let block = &mut blocks[index];
                    block.check();
                    match rng.u8(..8) {
                        0 => block.resize(len),
                        1 => *block = Block::from_zeroes(rng.u64(..), len),
                        _ => *block = Block::new(rng.u64(..), len),
                    }
                }
            }
            start.elapsed()
        }
    }

    /// A length in words, such that each doubling of size is as likely as the next.
    fn words(rng: &mut Rng, least: usize, most: usize) -> usize {
        (least as f64 * (most as f64 / least as f64).powf(rng.f64())) as usize / size_of::<u64>()
    }

    /// Words that count up from a random tag, so that an overlap or a shifted copy shows.
    struct Block {
        tag: u64,
        words: Vec<u64>,
    }

    fn pattern(tag: u64, range: std::ops::Range<usize>) -> impl Iterator<Item = u64> {
        range.map(move |index| tag.wrapping_add(index as u64))
    }

    impl Block {
        fn new(tag: u64, len: usize) -> Self {
            let words = pattern(tag, 0..len).collect();
            Self { tag, words }
        }

        /// Adds the pattern to what `alloc_zeroed` gave, so that a stale word fails the next check.
        fn from_zeroes(tag: u64, len: usize) -> Self {
            let mut words = std::hint::black_box(vec![0_u64; len]);
            for (word, wanted) in words.iter_mut().zip(pattern(tag, 0..len)) {
                *word ^= wanted;
            }
            Self { tag, words }
        }

        fn resize(&mut self, len: usize) {
            self.words.truncate(len);
            self.words.shrink_to_fit();
            self.words.reserve_exact(len - self.words.len());
            self.words.extend(pattern(self.tag, self.words.len()..len));
        }

        fn check(&self) {
            let (address, len) = (self.words.as_ptr(), self.words.len());
            let pairs = self.words.iter().zip(pattern(self.tag, 0..len));
            let damage = pairs.fold(0, |damage, (word, wanted)| damage | (word ^ wanted));
            assert_eq!(damage, 0, "the block of {len} words at {address:p} is damaged");
        }
    }
}
