// A pool as the pinned memory of RMM and cuDF. It needs RMM's headers and the CUDA runtime's.
//
//     g++ -std=c++20 capi/examples/rmm.cpp -Icapi/include -Ltarget/release -lnumaheap_pool -lrmm -lcudart

#include <numaheap_rmm.hpp>

#include <algorithm>
#include <iostream>

int main() {
    const auto pool = numaheap::pool::for_gpu(0, 64 << 20);
    numaheap::rmm_resource resource{pool};
    // This is the type that cudf::set_pinned_memory_resource takes.
    rmm::host_device_async_resource_ref pinned = resource;

    constexpr std::size_t batches = 100, size = 1 << 20;
    cudaStream_t stream;
    void *device;
    if (cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) || cudaMalloc(&device, size)) return 1;
    for (std::size_t batch = 0; batch < batches; ++batch) {
        auto *host = static_cast<char *>(pinned.allocate(stream, size, 256));
        std::fill_n(host, size, batch);
        if (cudaMemcpyAsync(device, host, size, cudaMemcpyHostToDevice, stream)) return 1;
        // This does not wait, and the next batch cannot overwrite the copy's source.
        pinned.deallocate(stream, host, size, 256);
        if (batch % 8 == 7 && cudaStreamSynchronize(stream)) return 1;
    }
    std::cout << batches << " batches through " << (pool.stats().pinned >> 20) << " MiB\n";
    return cudaStreamSynchronize(stream);
}
