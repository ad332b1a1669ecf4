// numaheap_rmm.hpp against RMM itself. With an argument, it also times it beside RMM's own pool.

#include <numaheap_rmm.hpp>
#include <rmm/mr/pool_memory_resource.hpp>

#include <algorithm>
#include <barrier>
#include <thread>
#include <vector>

#include "../check.h"
#include "driver.h"

static cudaStream_t new_stream() {
    cudaStream_t stream;
    CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) == cudaSuccess);
    return stream;
}

// RMM's own pool hands a block straight back on its stream, and the CPU overwrites a copy's source.
static void the_host_can_write_at_once_even_on_the_same_stream(size_t size, bool is_per_thread) {
    numaheap::rmm_resource resource{numaheap::pool::for_gpu(0)};
    rmm::host_device_async_resource_ref pinned = resource;
    const cudaStream_t stream = is_per_thread ? cudaStreamPerThread : new_stream();
    const size_t count = size < MIB ? 1000 : 5;
    char *device;
    int stalled;
    CHECK(cudaMalloc((void **)&device, count * size) == cudaSuccess);
    stall(stream, &stalled);
    for (size_t index = 0; index < count; ++index) {
        void *host = memset(pinned.allocate(stream, size, 256), index % 251, size);
        CHECK(cudaMemcpyAsync(device + index * size, host, size, cudaMemcpyHostToDevice, stream) == cudaSuccess);
        pinned.deallocate(stream, host, size, 256);
    }
    CHECK(is_per_thread || cudaStreamDestroy(stream) == cudaSuccess);
    resume(&stalled);
    CHECK(cuCtxSynchronize() == 0);
    for (size_t index = 0; index < count; ++index) CHECK(is_all(device + index * size, index % 251, size));
}

static void it_keeps_rmms_conventions() {
    const auto pool = numaheap::pool::for_gpu(0, MIB);
    cuda::mr::any_resource<cuda::mr::host_accessible, cuda::mr::device_accessible> owning{numaheap::rmm_resource{pool}};
    auto copy = owning;
    CHECK(copy == owning && owning.allocate_sync(0, 256) == nullptr);
    void *page = owning.allocate_sync(8, 4096);
    CHECK(is_aligned(page, 4096));
    try {
        (void)owning.allocate(cudaStream_t{}, MIB, 256);
        CHECK(!"room in a full pool");
    } catch (const rmm::out_of_memory &error) {
        CHECK(strstr(error.what(), "max_size"));
    }
    copy.deallocate_sync(page, 8, 4096);
    CHECK(pool.stats().in_use == 0);
}

// cudaHostAlloc, as RMM's pool has beneath it in cuDF.
struct HostAlloc {
    void *allocate_sync(size_t size, size_t) {
        void *host;
        CHECK(cuMemHostAlloc(&host, size + 256, 0) == 0);
        return (void *)rmm::align_up((size_t)host, 256);
    }
    void *allocate(cuda::stream_ref, size_t size, size_t alignment) { return allocate_sync(size, alignment); }
    void deallocate_sync(void *, size_t, size_t) noexcept {}
    void deallocate(cuda::stream_ref, void *, size_t, size_t) noexcept {}
    bool operator==(const HostAlloc &) const = default;
    friend void get_property(const HostAlloc &, cuda::mr::device_accessible) noexcept {}
};

struct Cost {
    double nanoseconds, calls;
    auto operator<=>(const Cost &) const = default;
};

// What one buffer of 1 KiB costs: the time over all threads' buffers, and the driver's calls.
static Cost measure(rmm::device_async_resource_ref resource, const std::vector<cudaStream_t> &streams) {
    const size_t each = 320'000 / streams.size();
    std::barrier turn(streams.size() + 1);
    std::vector<std::jthread> threads;
    for (cudaStream_t stream : streams) {
        threads.emplace_back([&, stream] {
            CHECK(cudaStreamSynchronize(stream) == cudaSuccess);
            turn.arrive_and_wait();
            turn.arrive_and_wait();
            for (size_t round = 0; round < each; ++round) {
                resource.deallocate(stream, resource.allocate(stream, KIB, 256), KIB, 256);
            }
        });
    }
    turn.arrive_and_wait();
    const size_t calls = driver_calls();
    const auto began = std::chrono::steady_clock::now();
    turn.arrive_and_wait();
    threads.clear();
    const std::chrono::duration<double, std::nano> time = std::chrono::steady_clock::now() - began;
    const double buffers = each * streams.size();
    return {time.count() / buffers, (driver_calls() - calls) / buffers};
}

static void compare(int rounds) {
    numaheap::rmm_resource ours{numaheap::pool::for_gpu(0)};
    // It is never destroyed, which would call the runtime inside librmm.so.
    auto &theirs = *new rmm::mr::pool_memory_resource(HostAlloc{}, 0);
    printf("Simulated driver; 1 KiB allocated and freed on a stream; median of %d.\n\n", rounds);
    printf("| Threads | numaheap, ns | calls | RMM's pool, ns | calls |\n|---|---|---|---|---|\n");
    for (size_t threads = 1; threads <= 32; threads *= 2) {
        std::vector<cudaStream_t> streams(threads);
        std::ranges::generate(streams, new_stream);
        std::vector<Cost> costs[2];
        for (int round = 0; round < rounds; ++round) {
            costs[0].push_back(measure(ours, streams));
            costs[1].push_back(measure(theirs, streams));
        }
        printf("| %zu |", threads);
        for (auto &cost : costs) {
            std::ranges::sort(cost);
            printf(" %.0f | %.2f |", cost[rounds / 2].nanoseconds, cost[rounds / 2].calls);
        }
        printf("\n");
        CHECK(costs[0][rounds / 2].calls < 0.1);
    }
}

int main(int count, char **arguments) {
    for (size_t size : {KIB, MIB}) {
        for (bool is_per_thread : {false, true}) the_host_can_write_at_once_even_on_the_same_stream(size, is_per_thread);
    }
    it_keeps_rmms_conventions();
    if (count > 1) compare(atoi(arguments[1]));
}
