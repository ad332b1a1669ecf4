// numaheap_rmm.hpp: a pinned pool as a stream-ordered resource of RMM's, for host and device.
//
//     static numaheap::rmm_resource pinned{numaheap::pool::for_gpu(0)};
//     cudf::set_pinned_memory_resource(pinned);
//
// It is tested against RMM 26.10 over a simulated driver. It has not run on a GPU.

#ifndef NUMAHEAP_RMM_HPP
#define NUMAHEAP_RMM_HPP

#include "numaheap.hpp"

#include <rmm/aligned.hpp>
#include <rmm/error.hpp>
#include <rmm/resource_ref.hpp>

namespace numaheap {

// Copies share one pool. Memory is free for the CPU as soon as it is allocated, whatever the stream,
// and is handed out again only after the work that its deallocation was ordered behind.
class rmm_resource {
public:
    explicit rmm_resource(numaheap::pool pool) : pool_(std::move(pool)) {
        if (!numaheap_pool_is_device_accessible(pool_.get())) {
            throw std::invalid_argument("numaheap::rmm_resource needs a pool for a GPU that can use host pointers");
        }
    }

    [[nodiscard]] void *allocate(cuda::stream_ref, std::size_t size,
                                 std::size_t alignment = rmm::CUDA_ALLOCATION_ALIGNMENT) {
        return allocate_sync(size, alignment);
    }

    // A failure, as on a stream under capture, only delays the memory's return.
    void deallocate(cuda::stream_ref stream, void *pointer, std::size_t,
                    std::size_t = rmm::CUDA_ALLOCATION_ALIGNMENT) noexcept {
        cudaStream_t handle = stream.get();
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
        if (!handle) handle = cudaStreamPerThread;
#endif
        numaheap_pinned_free_async(pool_.get(), pointer, handle);
    }

    [[nodiscard]] void *allocate_sync(std::size_t size, std::size_t alignment = rmm::CUDA_ALLOCATION_ALIGNMENT) {
        if (size == 0) return nullptr;
        if (void *pointer = numaheap_pinned_aligned_alloc(pool_.get(), alignment, size, 0)) return pointer;
        if (errno == ENOMEM) throw rmm::out_of_memory(numaheap_last_error());
        throw rmm::bad_alloc(numaheap_last_error());
    }

    void deallocate_sync(void *pointer, std::size_t, std::size_t = rmm::CUDA_ALLOCATION_ALIGNMENT) noexcept {
        numaheap_pinned_free(pointer);
    }

    bool operator==(const rmm_resource &other) const noexcept { return pool_.get() == other.pool_.get(); }
    bool operator!=(const rmm_resource &other) const noexcept { return !(*this == other); }

    friend void get_property(const rmm_resource &, cuda::mr::host_accessible) noexcept {}
    friend void get_property(const rmm_resource &, cuda::mr::device_accessible) noexcept {}

private:
    numaheap::pool pool_;
};

static_assert(cuda::mr::resource_with<rmm_resource, cuda::mr::host_accessible, cuda::mr::device_accessible>);

}  // namespace numaheap

#endif
