/* numaheap.h: what libnumaheap.so offers beyond malloc and new. For C99, C++ and later.
 *
 * Link with -lnumaheap. Any thread may call any function. One that fails returns -1 or NULL, sets
 * errno, and leaves a message for numaheap_last_error(). Sizes are in bytes.
 *
 * Later versions only add functions, and fields at the end of structures. A function that fills a
 * structure takes its size, writes no more than that, and zeroes the fields that it does not know.
 */

#ifndef NUMAHEAP_H
#define NUMAHEAP_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The cause of this thread's latest failure in a function below, valid until its next one. Never
 * NULL, but empty if there was no failure, or no memory even for the message. */
const char *numaheap_last_error(void);

/* ---- The heap ---- */

/* The figures are read while other threads go on, and so need not add up exactly. */
typedef struct numaheap_stats_t {
    uint64_t live;                  /* Bytes of the blocks that the program holds, as rounded up. */
    uint64_t resident;              /* Bytes kept in RAM. An upper bound while blocks are unwritten. */
    uint64_t peak;                  /* The most that has been resident. */
    uint64_t cached;                /* Bytes of free blocks in threads' caches. */
    uint64_t idle;                  /* Bytes of free pages that are resident. */
    uint64_t stock;                 /* Those of them that are prefaulted and not yet used. */
    uint64_t small_hits;            /* Small blocks that came straight from a thread's cache. */
    uint64_t small_misses;          /* Small blocks for which a cache had to be refilled. */
    uint64_t chunk_hits;            /* Larger blocks, up to 32 MiB, that came from a thread's cache. */
    uint64_t chunk_misses;          /* Those that came from a node's arena. */
    uint64_t prefaulted_by_workers; /* Bytes that the program's own threads have prefaulted. */
    uint64_t prefaulted_by_helper;  /* Bytes that the background thread has prefaulted. */
    uint64_t purged;                /* Bytes given back to the kernel. */
    uint64_t purges;                /* How many times memory was given back. */
    uint64_t spills;                /* Requests that went to another node as their own was full. */
    uint64_t cross_node_frees;      /* Blocks freed by a thread on another node than theirs. */
} numaheap_stats_t;

/* Reads the figures of the whole heap: numaheap_stats(&stats, sizeof stats). Returns 0. */
int numaheap_stats(numaheap_stats_t *stats, size_t size);

/* The same for one node. EINVAL: it does not exist, has no memory, or is closed to the process. */
int numaheap_node_stats(int node, numaheap_stats_t *stats, size_t size);

/* Prefaults now, so that this much free memory is resident on the calling thread's node. A piece that
 * is resident and free already counts. Returns 0. ENOMEM: it would pass NUMAHEAP_LIMIT, or come
 * close to the limit of RAM or of a cgroup. */
int numaheap_reserve(size_t bytes);

/* Gives all free memory back to the kernel, with what any thread has cached or reserved. */
void numaheap_trim(void);

/* The node on which the kernel says that the page at any address lies. ENOENT: the page is not in
 * RAM, as when it has never been written, or the kernel will not tell. */
int numaheap_node_of(const void *address);

/* Like malloc and aligned_alloc, but on one node while that has room. realloc may move the block
 * to its caller's node. EINVAL: a bad node or alignment. ENOMEM: no memory. */
void *numaheap_alloc_on_node(size_t size, int node);
void *numaheap_aligned_alloc_on_node(size_t alignment, size_t size, int node);

/* Frees such a block, or does nothing with NULL. free does the same, unless the library came in
 * through dlopen and so is not the program's malloc. */
void numaheap_free(void *block);

/* ---- Pinned memory ----
 *
 * A forked child cannot use its parent's pools, and finds zeroes in their buffers. */

typedef struct numaheap_pool numaheap_pool;
typedef struct numaheap_buffer numaheap_buffer;

#define NUMAHEAP_ANY_NODE (-1) /* The GPU's nearest node, or that of the thread that allocates. */
#define NUMAHEAP_NO_GPU (-1)   /* Pin with mlock, as suits io_uring and RDMA. */

/* Makes a pool, which pins nothing yet and never more than max_size. Zero means half of the memory
 * that the process may use. Given the number of a GPU, it registers its memory with CUDA, and that
 * GPU's primary context becomes current on this thread.
 * EINVAL: a bad node. ENODEV: no driver or no such GPU. EIO: the driver failed. */
numaheap_pool *numaheap_pool_create(size_t max_size, int node, int gpu);

/* Ends a pool, or does nothing with NULL. Its buffers stay valid until they are freed. */
void numaheap_pool_destroy(numaheap_pool *pool);

/* Takes a buffer, which holds zeroes or whatever an earlier one left there. It is aligned to 256
 * bytes, and to a page if it is that long. ENOMEM: the pool's maximum, RLIMIT_MEMLOCK or RAM is in
 * the way. EPERM: the pool is the parent process's. EIO: the driver failed. */
numaheap_buffer *numaheap_pool_alloc(numaheap_pool *pool, size_t size);

/* A buffer's bytes, and how many were asked for. */
void *numaheap_buffer_data(const numaheap_buffer *buffer);
size_t numaheap_buffer_size(const numaheap_buffer *buffer);

/* Returns a buffer to its pool, or does nothing with NULL. It can be reused at once, so wait first
 * for any device that is still copying it. */
void numaheap_buffer_free(numaheap_buffer *buffer);

/* Unpins what is free. */
void numaheap_pool_trim(numaheap_pool *pool);

typedef struct numaheap_pool_stats_t {
    uint64_t pinned; /* Bytes that are pinned, in use or free. */
    uint64_t in_use; /* Bytes that buffers hold, as rounded up. */
    uint64_t hits;   /* Allocations served from memory that was pinned already. */
    uint64_t misses; /* Allocations that had to pin memory. */
} numaheap_pool_stats_t;

/* Reads a pool's figures. Returns 0. */
int numaheap_pool_stats(const numaheap_pool *pool, numaheap_pool_stats_t *stats, size_t size);

#ifdef __cplusplus
}
#endif

#endif
