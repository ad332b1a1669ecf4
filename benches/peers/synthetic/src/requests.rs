//! One thread whose latency matters. It serves requests, between which it polls for the next.
//! Only the time within requests counts. The harness confines the process to one CPU.

use std::collections::VecDeque;
use std::hint::black_box;
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::block::PAGE;
use crate::{Checksum, KIB, MIB, Run};

/// So that the 99.9th percentile is not the slowest.
const REQUESTS: usize = 4000;

const BETWEEN_REQUESTS: Duration = Duration::from_micros(50);

/// A request's body is read into a buffer, decoded into one twice as large, and answered from a
/// copy of a part of that. Bodies are of 64 KiB to 2 MiB, and one in 200 is of up to 16 MiB.
pub fn temporaries(run: &mut Run) -> Checksum {
    serve(run, REQUESTS, BETWEEN_REQUESTS, |rng| {
        let most = if rng.u8(..200) == 0 { 16 * MIB } else { 2 * MIB };
        let body = filled(rng, 64 * KIB, most);
        let decoded = black_box(body.repeat(2));
        read(&black_box(decoded[..body.len() / 4].to_vec()))
    })
}

/// A request counts keys in a zeroed table of 256 KiB to 8 MiB, four keys for each page.
pub fn zeroed_tables(run: &mut Run) -> Checksum {
    serve(run, REQUESTS, BETWEEN_REQUESTS, |rng| {
        let mut table = black_box(vec![0_u8; size(rng, 256 * KIB, 8 * MIB)]);
        let keys = 4 * table.len() / PAGE;
        let count = |_| {
            let key = rng.usize(..table.len());
            table[key] = table[key].wrapping_add(1);
            usize::from(table[key])
        };
        (0..keys).map(count).sum()
    })
}

/// A request blends two translucent layers into a zeroed frame of 3,840 by 2,160 pixels, with 16 bits
/// for each of four channels. That is 63 MiB.
pub fn frames(run: &mut Run) -> Checksum {
    const ROW: usize = 4 * 3840;
    serve(run, 40, BETWEEN_REQUESTS, |rng| {
        let mut frame = black_box(vec![0_u16; ROW * 2160]);
        for first_row in [0, rng.usize(..2160)] {
            let colour = rng.u16(..);
            frame[ROW * first_row..].iter_mut().for_each(|it| *it = *it / 2 + colour / 2);
        }
        frame.iter().step_by(PAGE).map(|&channel| usize::from(channel)).sum()
    })
}

/// Each request adds an entry of 256 KiB to 2 MiB to a cache. That grows to 256 entries, and then
/// each request evicts nine until few are left. Each tide is 128 entries higher than the last.
pub fn tides(run: &mut Run) -> Checksum {
    let (mut cache, mut high_water, mut is_ebbing) = (VecDeque::new(), 256, false);
    serve(run, REQUESTS, BETWEEN_REQUESTS, move |rng| {
        cache.push_back(filled(rng, 256 * KIB, 2 * MIB));
        if cache.len() >= high_water {
            (is_ebbing, high_water) = (true, high_water + 128);
        }
        is_ebbing &= cache.len() > 16;
        let evicted = cache.drain(..if is_ebbing { 9 } else { 0 });
        evicted.map(|entry| usize::from(entry[0])).sum::<usize>() + read(&cache[cache.len() - 1])
    })
}

/// A high-speed camera delivers a frame of 1,920 by 1,080 pixels, which is 3 MiB, every millisecond. Each request copies one from
/// the capture buffer to a recording in memory, which grows to about half a gibibyte.
pub fn recording(run: &mut Run) -> Checksum {
    let (mut captured, mut frames) = (vec![1_u8; 1920 * 1080 * 3 / 2], Vec::new());
    serve(run, 170, Duration::from_millis(1), move |rng| {
        captured[0] = rng.u8(..);
        frames.push(black_box(&captured).clone());
        read(&frames[frames.len() - 1])
    })
}

/// Between two powers of two, with each doubling as likely as the next.
fn size(rng: &mut Rng, least: usize, most: usize) -> usize {
    let base = 1 << rng.u32(least.ilog2()..most.ilog2());
    rng.usize(base..2 * base)
}

fn filled(rng: &mut Rng, least: usize, most: usize) -> Vec<u8> {
    black_box(vec![rng.u8(1..); size(rng, least, most)])
}

fn read(buffer: &[u8]) -> usize {
    buffer.iter().step_by(PAGE).map(|&byte| usize::from(byte)).sum()
}

fn serve(
    run: &mut Run,
    count: usize,
    pause: Duration,
    mut request: impl FnMut(&mut Rng) -> usize,
) -> Checksum {
    let mut times = Vec::with_capacity(count);
    let checksum = run.timed(|| {
        let mut rng = Rng::with_seed(0);
        let timed = |_| {
            let polling = Instant::now();
            while polling.elapsed() < pause {}
            let start = Instant::now();
            let answer = request(&mut rng);
            times.push(start.elapsed());
            answer
        };
        (0..count).map(timed).collect::<Checksum>()
    });
    times.sort();
    run.note("seconds", times.iter().sum::<Duration>().as_secs_f64());
    run.note("request_p999_seconds", times[count - 1 - count / 1000].as_secs_f64());
    checksum
}
