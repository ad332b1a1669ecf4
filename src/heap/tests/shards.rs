//! An arena has shards for as many threads as a large machine can run.

use super::*;
use crate::spans::Shards;
use std::collections::HashSet;

#[test]
fn five_hundred_threads_get_a_shard_each_and_glances_see_them_all() {
    each_alone(&[500], |&count| {
        drop(Block::new(Layout::new::<u64>(), false, &UNHELPED));
        let arena = Arena::current().unwrap();
        let shards = Shards::of(arena).unwrap();
        let joined = (1..count).map(|_| shards.join_among(count).unwrap().number);
        let numbers: HashSet<u16> = joined.collect();
        assert_eq!(numbers.len(), count - 1);
        assert!(numbers.iter().all(|&number| Shards::arena_of(number) == arena.number));
        assert!(shards.glance().count() < 20);
        let glanced = (0..shards.glances()).flat_map(|_| shards.glance().map(|it| it.number));
        assert!(glanced.collect::<HashSet<_>>().is_superset(&numbers));
    });
}
