// A stub of the CUDA runtime over the simulated driver: what RMM's pool and the example call.
//
// librmm.so embeds the real runtime, which cannot start on that driver. So the program supplies the
// functions through which its pool would reach it, and they take the place of the library's own.

#include <rmm/mr/pool_memory_resource.hpp>

#include "driver.h"

namespace {

// As the runtime does, gives a thread GPU 0's context on its first call.
void start() {
    thread_local bool started = [] {
        CUcontext context;
        return cuInit(0) + cuDevicePrimaryCtxRetain(&context, 0) + cuCtxSetCurrent(context) == 0;
    }();
    if (!started) std::abort();
}

}  // namespace

#define STUB(name, parameters, call) \
    cudaError_t name parameters { return start(), static_cast<cudaError_t>(call); }

STUB(cudaStreamCreateWithFlags, (cudaStream_t * stream, unsigned flags), cuStreamCreate(stream, flags))
STUB(cudaStreamDestroy, (cudaStream_t stream), cuStreamDestroy_v2(stream))
STUB(cudaStreamGetId, (cudaStream_t stream, unsigned long long *id), cuStreamGetId(stream, id))
STUB(cudaStreamSynchronize, (cudaStream_t stream), cuStreamSynchronize(stream))
STUB(cudaStreamWaitEvent, (cudaStream_t stream, cudaEvent_t event, unsigned), cuStreamWaitEvent(stream, event, 0))
STUB(cudaEventCreateWithFlags, (cudaEvent_t * event, unsigned flags), cuEventCreate(event, flags))
STUB(cudaEventDestroy, (cudaEvent_t event), cuEventDestroy_v2(event))
STUB(cudaEventRecord, (cudaEvent_t event, cudaStream_t stream), cuEventRecord(event, stream))
STUB(cudaEventSynchronize, (cudaEvent_t event), cuEventSynchronize(event))
STUB(cudaMalloc, (void **device, size_t size), cuMemAllocAsync((CUdeviceptr *)device, size, nullptr))
STUB(cudaMemcpyAsync, (void *to, const void *from, size_t size, cudaMemcpyKind, cudaStream_t stream),
     cuMemcpyHtoDAsync_v2((CUdeviceptr)to, from, size, stream))
STUB(cudaGetLastError, (), 0)

const char *cudaGetErrorName(cudaError_t) { return "simulated"; }
const char *cudaGetErrorString(cudaError_t) { return "simulated"; }

rmm::cuda_device_id rmm::get_current_cuda_device() { return cuda_device_id{0}; }
int rmm::get_num_cuda_devices() { return 1; }

template class rmm::mr::detail::stream_ordered_memory_resource<rmm::mr::detail::pool_memory_resource_impl,
                                                               rmm::mr::detail::coalescing_free_list>;
