//! The `NUMAHEAP_` variables, as people type them, reach the running heap.

use crate::support::kernel::{percent_present, resident};
use crate::support::*;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

fn prefaults() -> bool {
    percent_present([&Block::new(CHUNK)]) > 50
}

fn has_no_limit() {
    assert!(on_thread(|| Block::try_new(2 * GIB)).is_some());
}

#[track_caller]
fn one_line_with(said: &str, words: &[&str]) {
    assert_eq!(said.lines().count(), 1, "{said}");
    assert!(words.iter().all(|word| said.contains(word)), "{words:?} in {said}");
}

#[test]
fn sizes_are_read_as_people_type_them() {
    let sizes = [
        ("512M", 512),
        ("512 MiB", 512),
        (" 512mb ", 512),
        ("1.5g", 1536),
        ("2GB", 2048),
        ("268435456", 256),
    ];
    for (text, mebibytes) in sizes {
        Child::new().with("LIMIT", text).run(|| {
            assert!(Block::try_new(mebibytes * MIB + 1).is_none());
            assert!(Block::try_new(mebibytes * MIB / 100 * 96).is_some());
        });
    }
}

#[test]
fn switches_are_read_as_people_type_them() {
    for (text, on) in [
        ("1", true),
        ("on", true),
        ("True", true),
        ("0", false),
        (" OFF ", false),
        ("False", false),
    ] {
        Child::new().with("PREFAULT", text).run(|| assert_eq!(prefaults(), on));
    }
}

#[test]
fn a_bad_value_gets_one_line_and_the_default() {
    let mistakes = [
        ("LIMIT", "lots"),
        ("LIMIT", "-1"),
        ("LIMIT", "1,5g"),
        ("LIMIT", "99999999999999999999999G"),
        ("RESERVE", "12 parsecs"),
        ("PREFAULT", "maybe"),
        ("HUGE_PAGES", "3M"),
        ("PLACEMENT", "nearby"),
        ("PLACEMENT", "999"),
        ("HELPER", "cpu:99999"),
        ("HELPER", "3"),
        ("DECAY", "soon"),
        ("STATS", "loud"),
    ];
    let defaults_apply = || {
        check!(resident(), < 4 * MIB);
        has_no_limit();
    };
    for (name, value) in mistakes {
        let words = [&format!("NUMAHEAP_{name}"), value, "accepted"];
        Child::new()
            .with(name, value)
            .run_and_read(defaults_apply, |said| one_line_with(said, &words));
    }
}

#[test]
fn a_value_that_is_not_a_line_of_text_still_gets_one_line() {
    for value in [&b"1\n2\n3"[..], b"\xff\xfe", &[b'9'; 50_000]] {
        let child = Child::new().with("LIMIT", OsStr::from_bytes(value));
        child.run_and_read(has_no_limit, |said| {
            one_line_with(said, &["NUMAHEAP_LIMIT", "accepted"])
        });
    }
}

#[test]
fn an_unknown_name_gets_one_line_that_offers_the_right_one() {
    Child::new()
        .with("LIMT", "1M")
        .run_and_read(has_no_limit, |said| one_line_with(said, &["NUMAHEAP_LIMT", "LIMIT"]));
}

#[test]
fn a_reserve_that_cannot_be_had_gets_one_line() {
    for child in [
        Child::new().with("RESERVE", "1000T"),
        Child::new().with("RESERVE", "1G").with("LIMIT", "256M"),
    ] {
        child.run_and_read(exercise, |said| one_line_with(&said.to_lowercase(), &["reserve"]));
    }
}

#[test]
fn the_figures_are_printed_at_exit_on_request() {
    Child::new().with("STATS", "on").run_and_read(
        || std::mem::forget(blocks(64 * MIB, CHUNK)),
        |said| assert!(["live", "64", "resident"].iter().all(|word| said.contains(word)), "{said}"),
    );
}
