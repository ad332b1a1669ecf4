//! The `#[global_allocator]`. Each program includes this file, since that is where users put theirs.

macro_rules! allocator {
    ($type:ty = $value:expr) => {
        #[cfg(not(feature = "latency"))]
        #[global_allocator]
        static HEAP: $type = $value;

        #[cfg(feature = "latency")]
        #[global_allocator]
        static HEAP: synthetic::latency::Timed<$type> = synthetic::latency::Timed($value);
    };
}

#[cfg(feature = "glibc")]
allocator!(std::alloc::System = std::alloc::System);
#[cfg(feature = "jemalloc")]
allocator!(tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc);
#[cfg(feature = "mimalloc")]
allocator!(mimalloc::MiMalloc = mimalloc::MiMalloc);
#[cfg(feature = "numaheap")]
allocator!(numaheap::NumaHeap = numaheap::NumaHeap::new());
#[cfg(feature = "rpmalloc")]
allocator!(rpmalloc::RpMalloc = rpmalloc::RpMalloc);
#[cfg(feature = "snmalloc")]
allocator!(snmalloc_rs::SnMalloc = snmalloc_rs::SnMalloc);
#[cfg(feature = "tcmalloc")]
allocator!(tcmalloc_better::TCMalloc = tcmalloc_better::TCMalloc);
