//! The driver's calls for each buffer, with 32 threads, a stream each, and buffers of 1 KiB.
//!
//! The count starts from an empty pool, and takes in joining the streams and pinning.

use super::*;
use numaheap::pinned::{ForeignStreams, PinnedBuf, PinnedStream};

const THREADS: usize = 32;
const BUFFERS: usize = 2000;

/// Runs each thread's releases, with the function that `prepare` makes for its stream.
fn assert_few_calls<F: FnMut(PinnedBuf)>(
    kind: &str,
    (gpu, pool): &(Cuda, PinnedPool),
    prepare: impl Fn(Arc<CudaStream>) -> F + Sync,
) {
    let streams = [(); THREADS].map(|()| new_stream(gpu));
    pool.trim();
    let before = calls();
    thread::scope(|scope| {
        for stream in &streams {
            scope.spawn(|| {
                gpu.context().bind_to_thread().unwrap();
                let mut release = prepare(stream.clone());
                (0..BUFFERS).for_each(|_| release(pool.alloc(KIB).unwrap()));
            });
        }
    });
    let each = (calls() - before) as f64 / (THREADS * BUFFERS) as f64;
    eprintln!("{kind}: {each:.3} calls for each buffer");
    assert!(each < 0.1, "{kind}");
}

#[test]
fn a_buffer_costs_under_a_tenth_of_a_call_on_every_kind_of_stream() {
    simulated(&[], || {
        let both @ (gpu, pool) = &gpu_and_pool();
        let behind = |joined: Result<PinnedStream, _>| {
            let joined = joined.unwrap();
            move |buffer| joined.release(buffer).unwrap()
        };
        let (context, foreign) = (gpu.context(), &ForeignStreams::new(pool, gpu).unwrap());
        assert_few_calls("cudarc's", both, |it| behind(pool.cuda_stream(&it)));
        assert_few_calls("legacy", both, |_| behind(pool.cuda_stream(&context.default_stream())));
        assert_few_calls("per-thread", both, |_| {
            behind(pool.cuda_stream(&context.per_thread_stream()))
        });
        // SAFETY: the streams outlive the threads.
        let raw = |it: Arc<CudaStream>| unsafe { pool.raw_cuda_stream(context, it.cu_stream()) };
        assert_few_calls("raw", both, |it| behind(raw(it)));
        assert_few_calls("foreign", both, |it| {
            // SAFETY: as above.
            move |buffer| unsafe { foreign.release(buffer, it.cu_stream()) }.unwrap()
        });
        assert_few_calls("none", both, |_| drop);
    });
}
