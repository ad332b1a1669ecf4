/* The calls that the tests make to the simulated driver, tests/pinned_cuda/libcuda.rs. */

#ifndef DRIVER_H
#define DRIVER_H

#include <stddef.h>
#include <unistd.h>

#ifdef __cplusplus
extern "C" {
#endif

/* RMM brings NVIDIA's own header. */
#ifndef CUDA_VERSION
int cuInit(unsigned flags);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxGetCurrent(void **context);
int cuCtxSetCurrent(void *context);
int cuCtxSynchronize(void);
int cuStreamCreate(void **stream, unsigned non_blocking);
int cuStreamDestroy_v2(void *stream);
int cuStreamGetId(void *stream, unsigned long long *id);
int cuStreamSynchronize(void *stream);
int cuStreamWaitEvent(void *stream, void *event, unsigned flags);
int cuStreamBeginCapture_v2(void *stream, unsigned mode);
int cuStreamEndCapture(void *stream, void **graph);
int cuLaunchHostFunc(void *stream, void (*function)(void *), void *data);
int cuEventCreate(void **event, unsigned flags);
int cuEventDestroy_v2(void *event);
int cuEventRecord(void *event, void *stream);
int cuEventSynchronize(void *event);
int cuMemAllocAsync(void **device, size_t size, void *stream);
int cuMemHostAlloc(void **host, size_t size, unsigned flags);
int cuMemFreeHost(void *host);
int cuMemcpyHtoDAsync_v2(void *device, const void *host, size_t size, void *stream);
#endif
int simulatedCalls(size_t counts[3]);

#ifdef __cplusplus
}
#endif

static inline size_t driver_calls(void) {
    size_t counts[3];
    simulatedCalls(counts);
    return counts[0];
}

/* How many ranges the driver has pinned. */
static inline size_t driver_pinnings(void) {
    size_t counts[3];
    simulatedCalls(counts);
    return counts[2];
}

static inline void wait_until_set(void *flag) {
    while (!__atomic_load_n((int *)flag, __ATOMIC_ACQUIRE)) usleep(200);
    __atomic_store_n((int *)flag, 0, __ATOMIC_RELEASE);
}

/* Holds up later work on a stream, as a long kernel would, until `resume`. */
static inline void stall(void *stream, int *flag) {
    *flag = 0;
    cuLaunchHostFunc((struct CUstream_st *)stream, wait_until_set, flag);
}

static inline void resume(int *flag) {
    __atomic_store_n(flag, 1, __ATOMIC_RELEASE);
    while (__atomic_load_n(flag, __ATOMIC_ACQUIRE)) usleep(200);
}

#endif
