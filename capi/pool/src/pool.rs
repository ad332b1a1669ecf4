//! `numaheap_pool`.

use crate::arguments::{given, handle, node_number, report};
use crate::error::{Failure, status};
use crate::gpu::Gpu;
use core::ffi::c_int;
use heap::pinned::{PinnedBuf, PinnedPool};
use libc::{EINVAL, ENOMEM, ETIMEDOUT};
use std::time::{Duration, Instant};

/// `NUMAHEAP_ANY_NODE` and `NUMAHEAP_NO_GPU`.
const NONE: c_int = -1;

/// `NUMAHEAP_POOL_REUSE_AT_ONCE`.
const REUSE_AT_ONCE: u64 = 1;

/// `numaheap_pool_options_t`.
#[repr(C)]
#[derive(Default)]
struct Options {
    max_size: usize,
    initial_size: usize,
    low_mark: usize,
    target_mark: usize,
    decay_ms: i64,
    flags: u64,
    node: c_int,
    gpu: c_int,
}

pub struct Pool {
    // First, so that the pool's end finds the streams gone.
    gpu: Option<Gpu>,
    pool: PinnedPool,
}

/// A time in milliseconds, of which any negative one is for ever.
fn duration(milliseconds: i64) -> Duration {
    milliseconds.try_into().map_or(Duration::MAX, Duration::from_millis)
}

impl Pool {
    fn new(options: Options) -> Result<Self, Failure> {
        if options.flags & !REUSE_AT_ONCE != 0 {
            return Err(Failure::new(
                EINVAL,
                format_args!("unknown flags in {:#x}", options.flags),
            ));
        }
        let mut builder = PinnedPool::builder()
            .initial_size(options.initial_size)
            .marks(options.low_mark, options.target_mark);
        if options.max_size != 0 {
            builder = builder.max_size(options.max_size);
        }
        if options.decay_ms != 0 {
            builder = builder.decay(duration(options.decay_ms));
        }
        if options.flags & REUSE_AT_ONCE != 0 {
            // SAFETY: the header says what this flag promises.
            builder = unsafe { builder.reuse_at_once() };
        }
        if options.node != NONE {
            builder = builder.node(node_number(options.node)?);
        }
        match options.gpu {
            NONE => Ok(Self { gpu: None, pool: builder.build()? }),
            gpu @ ..NONE => Err(Failure::new(EINVAL, format_args!("GPU {gpu} is negative"))),
            gpu => {
                Gpu::build(builder, gpu as usize).map(|(pool, gpu)| Self { gpu: Some(gpu), pool })
            }
        }
    }

    pub fn gpu(&self) -> Result<&Gpu, Failure> {
        let cause =
            "this pool is only locked with mlock, and takes no stream; create it with a GPU";
        self.gpu.as_ref().ok_or_else(|| Failure::new(EINVAL, cause))
    }

    #[inline]
    pub fn alloc(&self, size: usize, timeout_ms: i64) -> Result<PinnedBuf, Failure> {
        if timeout_ms == 0 {
            return Ok(self.pool.alloc(size)?);
        }
        let (began, timeout) = (Instant::now(), duration(timeout_ms));
        self.pool.alloc_timeout(size, timeout).map_err(|error| match Failure::from(error) {
            Failure(ENOMEM) if began.elapsed() >= timeout => Failure(ETIMEDOUT),
            failure => failure,
        })
    }
}

#[unsafe(no_mangle)]
extern "C" fn numaheap_pool_create(max_size: usize, node: c_int, gpu: c_int) -> *mut Pool {
    handle(Pool::new(Options { max_size, node, gpu, ..Options::default() }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn numaheap_pool_create_with(options: *const u8, size: usize) -> *mut Pool {
    let known = size_of::<Options>();
    if options.is_null() || size < known {
        return Failure::new(EINVAL, "the options are NULL, or their size is too small").null();
    }
    // SAFETY: the header asks for `size` readable bytes, and any bytes are valid options.
    let (options, newer) = unsafe {
        let newer = std::slice::from_raw_parts(options.add(known), size - known);
        (options.cast::<Options>().read_unaligned(), newer)
    };
    if newer.iter().any(|&byte| byte != 0) {
        return Failure::new(EINVAL, "an option is set that this library is too old for").null();
    }
    handle(Pool::new(options))
}

#[unsafe(no_mangle)]
extern "C" fn numaheap_pool_destroy(pool: Option<Box<Pool>>) {
    drop(pool);
}

#[unsafe(no_mangle)]
extern "C" fn numaheap_pool_reserve(pool: Option<&Pool>, bytes: usize) -> c_int {
    status(given("pool", pool).and_then(|it| Ok(it.pool.reserve(bytes)?)))
}

#[unsafe(no_mangle)]
extern "C" fn numaheap_pool_trim(pool: Option<&Pool>) {
    pool.inspect(|it| it.pool.trim());
}

#[unsafe(no_mangle)]
extern "C" fn numaheap_pool_is_device_accessible(pool: Option<&Pool>) -> c_int {
    pool.and_then(|it| it.gpu.as_ref()).is_some_and(Gpu::shares_addresses).into()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn numaheap_pool_stats(pool: Option<&Pool>, out: *mut u8, size: usize) -> c_int {
    status(given("pool", pool).map(|it| it.pool.stats()).and_then(|stats| {
        let [pinned, in_use, pending] =
            [stats.pinned, stats.in_use, stats.pending].map(|it| it as u64);
        // The fields of `numaheap_pool_stats_t`, in its order. New ones go at the end.
        let figures = [pinned, in_use, stats.hits, stats.misses, pending, stats.waits];
        // SAFETY: the header asks this of the caller.
        unsafe { report(&figures, out, size) }
    }))
}
