//! Batches of blocks on their way between a thread that frees, the shard's own and a sweeper.

use crate::spans::remote::Remote;
use crate::spans::{Batch, home};
use crate::sync::AtomicUsize;
use crate::world::{BLOCKS, assert_accounted, block, model, write_to, zeroed};
use loom::thread::spawn;

fn post(remote: &Remote, address: usize) {
    // SAFETY: the entry is new.
    let mut batch = unsafe { Batch::empty(zeroed::<[AtomicUsize; 1]>()) };
    batch.push(block(address));
    remote.post(batch, 1).unwrap_or_else(|batch| _ = home::send(batch, None));
}

#[test]
fn a_batch_is_collected_or_swept_once() {
    for waits in [false, true] {
        model(2, move || {
            let (remote, mut kept) = (zeroed::<Remote>(), Vec::new());
            let sweep = move |waits| remote.drain(waits, |batch| _ = home::send(batch, None));
            post(remote, BLOCKS[0]);
            let (freer, sweeper) = (spawn(|| post(remote, BLOCKS[1])), spawn(move || sweep(waits)));
            remote.collect(|mut batch| {
                kept.extend(batch.pop().map(|it| write_to(it.into_address())))
            });
            freer.join().unwrap();
            sweeper.join().unwrap();
            sweep(true);
            assert_eq!(remote.bytes(), 0);
            assert_accounted(&BLOCKS[..2], kept);
        });
    }
}
