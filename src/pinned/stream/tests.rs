use crate::pinned::backend::{Backend, Event, Stream, StreamId};
use crate::pinned::error::Error;
use crate::pinned::pool::PinnedPool;
use crate::pinned::sync::lock;
use std::ptr::NonNull;

/// A device that pins nothing and is always idle.
struct Idle;

// SAFETY: it does nothing.
unsafe impl Backend for Idle {
    unsafe fn pin(&self, _: NonNull<[u8]>) -> Result<(), Error> {
        Ok(())
    }

    unsafe fn unpin(&self, _: NonNull<[u8]>) -> Result<(), Error> {
        Ok(())
    }
}

// SAFETY: it has no work, so every event is complete.
unsafe impl Stream for Idle {
    fn id(&self) -> StreamId {
        StreamId::new(0, 0, 0)
    }

    fn is_owned(&self) -> bool {
        true
    }

    fn check(&self) -> Result<(), Error> {
        Ok(())
    }

    fn record(&self) -> Result<Box<dyn Event>, Error> {
        Ok(Box::new(Self))
    }

    unsafe fn upload(&self, _: NonNull<[u8]>, _: u64) -> Result<(), Error> {
        unreachable!("the test copies nothing")
    }

    unsafe fn download(&self, _: u64, _: NonNull<[u8]>) -> Result<(), Error> {
        unreachable!("the test copies nothing")
    }
}

// SAFETY: as above.
unsafe impl Event for Idle {
    fn is_done(&self) -> Result<bool, Error> {
        Ok(true)
    }

    fn wait(&self) -> Result<(), Error> {
        Ok(())
    }
}

#[test]
fn the_hot_path_runs_while_another_thread_holds_the_lock() {
    let pool = PinnedPool::builder().backend(Idle).build().unwrap();
    let stream = pool.stream(Idle).unwrap();
    let work = || {
        for _ in 0..1000 {
            drop(pool.alloc(100).unwrap());
            stream.release(pool.alloc(1024).unwrap()).unwrap();
        }
    };
    let (turn, (done, finished)) = (std::sync::Barrier::new(2), std::sync::mpsc::channel());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            work();
            turn.wait();
            turn.wait();
            work();
            done.send(())
        });
        turn.wait();
        let held = lock(&pool.central().state);
        turn.wait();
        let outcome = finished.recv_timeout(std::time::Duration::from_secs(60));
        drop(held);
        assert_eq!(outcome, Ok(()));
    });
}
