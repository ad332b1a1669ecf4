/* The contracts of the C library's allocation functions. */

#include "check.h"

#include <malloc.h>
#include <numaheap.h>
#include <pthread.h>

void free_sized(void *block, size_t size);
void free_aligned_sized(void *block, size_t alignment, size_t size);

/* Both sides of each size at which the heap changes its ways. */
static const size_t SIZES[] = {
    1, 16, 17, 129, KIB, KIB + 1, 4 * KIB, 32 * KIB, 32 * KIB + 1, 256 * KIB, 256 * KIB + 1,
    MIB, 8 * MIB, 32 * MIB, 32 * MIB + 1, 128 * MIB - 1, 128 * MIB + 1, 300 * MIB,
};

static numaheap_stats_t stats(void) {
    numaheap_stats_t stats;
    CHECK(numaheap_stats(&stats, sizeof stats) == 0);
    return stats;
}

/* Large blocks are marked sparsely, so that the test stays small and quick. */
static size_t next_mark(size_t offset) {
    return offset + 1 + offset / 3;
}

static void mark(unsigned char *block, size_t size) {
    for (size_t at = 0; at < size; at = next_mark(at)) block[at] = at % 251 + 1;
    block[size - 1] = (size - 1) % 251 + 1;
}

static int is_marked(const unsigned char *block, size_t size) {
    for (size_t at = 0; at < size; at = next_mark(at)) {
        if (block[at] != at % 251 + 1) return 0;
    }
    return 1;
}

static void every_function_is_replaced(void) {
    const char *names[] = {
        "malloc", "free", "calloc", "realloc", "reallocarray", "aligned_alloc", "posix_memalign",
        "memalign", "valloc", "pvalloc", "malloc_usable_size", "free_sized", "free_aligned_sized",
        "malloc_trim", "mallinfo", "mallinfo2", "malloc_stats", "malloc_info",
    };
    for (size_t i = 0; i < COUNT(names); i++) CHECK(is_ours(names[i]));
}

/* A process's first blocks share a few classes, and so may be longer than later ones. */
static void use_first_blocks(size_t size) {
    unsigned char *blocks[4];
    for (size_t alignment = 16; alignment <= 4 * KIB; alignment *= 4) {
        blocks[0] = malloc(size), blocks[1] = calloc(1, size), blocks[2] = realloc(NULL, size);
        CHECK(is_all(blocks[1], 0, size) && is_aligned(blocks[3] = aligned_alloc(alignment, size), alignment));
        for (size_t i = 0; i < COUNT(blocks); i++) {
            CHECK(is_aligned(blocks[i], 16) && malloc_usable_size(blocks[i]) >= size);
            memset(blocks[i], i + 1, malloc_usable_size(blocks[i]));
        }
        for (size_t i = 0; i < COUNT(blocks); i++) CHECK(is_all(blocks[i], i + 1, malloc_usable_size(blocks[i])));
        size_t usable = malloc_usable_size(blocks[1]);
        CHECK((blocks[1] = realloc(blocks[1], 3 * usable)) && is_all(blocks[1], 2, usable));
        CHECK((blocks[2] = realloc(blocks[2], size / 2 + 1)) && is_all(blocks[2], 3, size / 2 + 1));
        free_sized(blocks[0], size);
        free_sized(blocks[1], 3 * usable);
        free_sized(blocks[2], size / 2 + 1);
        free_aligned_sized(blocks[3], alignment, size);
    }
}

/* Each size has a child, in which its blocks are among the first. */
static void the_first_blocks_are_blocks_like_any_other(void) {
    for (size_t size = 1; size <= KIB; size += 8 + size / 4) {
        pid_t child = fork();
        if (child == 0) {
            uint64_t before = stats().live;
            use_first_blocks(size);
            /* A block that was freed as one of another class would be counted as such. */
            CHECK(stats().live == before);
            _exit(0);
        }
        CHECK(ends_well(child));
    }
}

static void only_the_first_blocks_are_rounded_up_far(void) {
    void *blocks[1000];
    size_t total = 0;
    numaheap_stats_t before = stats();
    for (size_t i = 0; i < COUNT(blocks); i++) {
        size_t usable = malloc_usable_size(blocks[i] = calloc(1, 16));
        CHECK(usable >= 16 && is_all(blocks[i], 0, 16));
        memset(blocks[i], i % 256, usable);
        total += usable;
    }
    CHECK(total < COUNT(blocks) * 16 + 17 * KIB);
    uint64_t calls = stats().small_hits + stats().small_misses - before.small_hits - before.small_misses;
    CHECK(calls >= COUNT(blocks) - 2 && calls <= COUNT(blocks));
    for (size_t i = 0; i < COUNT(blocks); i++) {
        CHECK(is_all(blocks[i], i % 256, malloc_usable_size(blocks[i])));
        free(blocks[i]);
    }
}

static void empty_blocks_are_distinct(void) {
    void *aligned = NULL;
    CHECK(posix_memalign(&aligned, 64, 0) == 0);
    void *blocks[] = {
        malloc(0), malloc(0), calloc(0, 8), calloc(8, 0), realloc(NULL, 0), aligned_alloc(64, 0),
        memalign(MIB, 0), valloc(0), pvalloc(0), reallocarray(NULL, 0, 8), aligned,
    };
    for (size_t i = 0; i < COUNT(blocks); i++) {
        CHECK(is_aligned(blocks[i], 16));
        for (size_t j = 0; j < i; j++) CHECK(blocks[i] != blocks[j]);
    }
    for (size_t i = 0; i < COUNT(blocks); i++) free(blocks[i]);
}

static void null_is_accepted(void) {
    free(NULL);
    free_sized(NULL, 0);
    free_aligned_sized(NULL, 64, 0);
    CHECK(malloc_usable_size(NULL) == 0);
}

static void impossible_sizes_fail_and_lose_nothing(void) {
    const size_t sizes[] = {SIZE_MAX, SIZE_MAX - 15, SIZE_MAX - 4096, PTRDIFF_MAX + (size_t)1,
                            PTRDIFF_MAX, PTRDIFF_MAX - 15, PTRDIFF_MAX - 4096, TOO_MUCH};
    unsigned char *small = malloc(100), *large = malloc(MIB);
    mark(small, 100);
    mark(large, MIB);
    for (size_t i = 0; i < COUNT(sizes); i++) {
        CHECK_FAILS(malloc(sizes[i]), NULL, ENOMEM);
        CHECK_FAILS(calloc(1, sizes[i]), NULL, ENOMEM);
        CHECK_FAILS(realloc(NULL, sizes[i]), NULL, ENOMEM);
        CHECK_FAILS(realloc(small, sizes[i]), NULL, ENOMEM);
        CHECK_FAILS(realloc(large, sizes[i]), NULL, ENOMEM);
        CHECK_FAILS(aligned_alloc(4096, sizes[i]), NULL, ENOMEM);
        CHECK_FAILS(memalign(MIB, sizes[i]), NULL, ENOMEM);
        CHECK_FAILS(valloc(sizes[i]), NULL, ENOMEM);
        CHECK_FAILS(pvalloc(sizes[i]), NULL, ENOMEM);
        void *result = small;
        CHECK_FAILS(posix_memalign(&result, 64, sizes[i]), ENOMEM, 0);
        CHECK(result == small);
    }
    /* These products wrap round to 0 and to 2. */
    CHECK_FAILS(calloc(4 * GIB, 4 * GIB), NULL, ENOMEM);
    CHECK_FAILS(reallocarray(small, 4 * GIB, 4 * GIB), NULL, ENOMEM);
    CHECK_FAILS(calloc(SIZE_MAX / 2 + 2, 2), NULL, ENOMEM);
    CHECK_FAILS(reallocarray(large, SIZE_MAX / 2 + 2, 2), NULL, ENOMEM);
    CHECK(is_marked(small, 100) && is_marked(large, MIB));
    free(small);
    free(large);
}

static void bad_alignments_are_refused(void) {
    const size_t alignments[] = {0, 3, 24, 4097, SIZE_MAX};
    void *result = NULL;
    for (size_t i = 0; i < COUNT(alignments); i++) {
        CHECK_FAILS(aligned_alloc(alignments[i], 8), NULL, EINVAL);
        CHECK_FAILS(posix_memalign(&result, alignments[i], 8), EINVAL, 0);
    }
    CHECK(posix_memalign(&result, sizeof(void *) / 2, 8) == EINVAL && result == NULL);
    CHECK_FAILS(memalign(SIZE_MAX, 8), NULL, EINVAL);
    CHECK_FAILS(aligned_alloc(TOO_MUCH, 8), NULL, ENOMEM);
    CHECK_FAILS(aligned_alloc(2 * TOO_MUCH, 8), NULL, ENOMEM);
    CHECK(is_aligned(result = memalign(48, 8), 64));
    free(result);
}

static void usable_bytes_belong_to_their_block(void) {
    for (size_t size = 1; size <= MIB; size += 1 + size / 24) {
        void *blocks[5];
        for (size_t i = 0; i < COUNT(blocks); i++) {
            CHECK(is_aligned(blocks[i] = malloc(size), 16));
            memset(blocks[i], i, malloc_usable_size(blocks[i]));
        }
        for (size_t i = 0; i < COUNT(blocks); i++) {
            size_t usable = malloc_usable_size(blocks[i]);
            CHECK(usable >= size && usable <= size + size / 8 + 16 && is_all(blocks[i], i, usable));
            i % 2 ? free(blocks[i]) : free_sized(blocks[i], size);
        }
    }
}

static void every_alignment_goes_with_every_size(void) {
    for (size_t alignment = 1; alignment <= GIB; alignment *= alignment < 128 * KIB ? 2 : 16) {
        for (size_t i = 0; i < COUNT(SIZES); i += 2) {
            unsigned char *block = aligned_alloc(alignment, SIZES[i]);
            CHECK(is_aligned(block, alignment) && malloc_usable_size(block) >= SIZES[i]);
            mark(block, malloc_usable_size(block));
            if (i % 4) {
                free_aligned_sized(block, alignment, SIZES[i]);
            } else {
                CHECK((block = realloc(block, 2 * SIZES[i])) && is_marked(block, SIZES[i]));
                free(block);
            }
        }
    }
    size_t page = sysconf(_SC_PAGESIZE);
    void *paged = valloc(1), *whole = pvalloc(page + 1), *posix;
    CHECK(is_aligned(paged, page) && is_aligned(whole, page) && malloc_usable_size(whole) >= 2 * page);
    CHECK(posix_memalign(&posix, 2 * MIB, 100) == 0 && is_aligned(posix, 2 * MIB));
    free(paged);
    free(whole);
    free(posix);
}

static void calloc_clears_used_memory(void) {
    for (size_t i = 0; SIZES[i] < 64 * MIB; i++) {
        free(memset(malloc(SIZES[i]), 0xff, SIZES[i]));
        void *block = calloc(SIZES[i], 1);
        CHECK(block && is_all(block, 0, SIZES[i]));
        free(block);
    }
}

static void realloc_goes_from_any_size_to_any(void) {
    for (size_t i = 0; i < COUNT(SIZES); i++) {
        for (size_t j = 0; j < COUNT(SIZES); j++) {
            size_t from = SIZES[i], to = SIZES[j];
            unsigned char *block = malloc(from);
            mark(block, from);
            block = j % 2 ? realloc(block, to) : reallocarray(block, 1, to);
            CHECK(is_aligned(block, 16) && is_marked(block, from < to ? from : to));
            CHECK(malloc_usable_size(block) >= to && malloc_usable_size(block) <= 3 * to + 32);
            mark(block, malloc_usable_size(block));
            CHECK_FAILS(realloc(block, 0), NULL, 0);
        }
    }
}

/* Such a block is a mapping of its own, of which only the marks are touched. */
static void a_giant_is_a_block_like_any_other(void) {
    unsigned char *block = malloc(300 * MIB);
    mark(block, 300 * MIB);
    unsigned char *giant = realloc(block, 13 * GIB);
    if (!giant) {
        puts("skipped: a giant, since the system will not map 13 GiB");
        free(block);
        return;
    }
    CHECK(is_marked(giant, 300 * MIB) && malloc_usable_size(giant) >= 13 * GIB);
    giant[malloc_usable_size(giant) - 1] = 1;
    CHECK((giant = realloc(giant, 40 * MIB)) && is_marked(giant, 40 * MIB));
    CHECK((giant = realloc(giant, 100)) && is_marked(giant, 100));
    free(giant);
    CHECK((giant = calloc(13, GIB)) && giant[0] == 0 && giant[13 * GIB - 1] == 0);
    free(giant);
}

static void success_leaves_errno_alone(void) {
    for (size_t i = 0; i < COUNT(SIZES); i++) {
        errno = EDOM;
        free(realloc(calloc(1, SIZES[i]), 2 * SIZES[i]));
        malloc_trim(0);
        CHECK(errno == EDOM);
    }
}

static size_t resident(void) {
    size_t pages;
    FILE *file = fopen("/proc/self/statm", "r");
    CHECK(file && fscanf(file, "%*u %zu", &pages) == 1 && fclose(file) == 0);
    return pages * sysconf(_SC_PAGESIZE);
}

static void trim_gives_memory_back(void) {
    void *block = memset(malloc(24 * MIB), 1, 24 * MIB);
    size_t before = resident();
    free(block);
    CHECK(malloc_trim(0) == 1 && resident() < before - 20 * MIB);
}

/* Threads swap blocks through these, so most are resized and freed by another than their maker. */
static size_t *shared[256];

static void *swap_blocks(void *argument) {
    unsigned seed = (uintptr_t)argument;
    for (int round = 0; round < 20000; round++) {
        size_t words = 1 + rand_r(&seed) % (round % 64 ? 200 : 100000);
        size_t *block = __atomic_exchange_n(&shared[rand_r(&seed) % COUNT(shared)], NULL, __ATOMIC_ACQ_REL);
        CHECK(!block || block[block[0] - 1] == block[0]);
        CHECK((block = realloc(block, words * sizeof *block)));
        block[0] = block[words - 1] = words;
        free(__atomic_exchange_n(&shared[rand_r(&seed) % COUNT(shared)], block, __ATOMIC_ACQ_REL));
    }
    return NULL;
}

static void blocks_pass_between_threads(void) {
    pthread_t threads[6];
    for (size_t i = 0; i < COUNT(threads); i++) CHECK(!pthread_create(&threads[i], NULL, swap_blocks, (void *)i));
    for (size_t i = 0; i < COUNT(threads); i++) CHECK(!pthread_join(threads[i], NULL));
    for (size_t i = 0; i < COUNT(shared); i++) free(shared[i]);
}

int main(void) {
    void (*tests[])(void) = {
        every_function_is_replaced,
        the_first_blocks_are_blocks_like_any_other,
        only_the_first_blocks_are_rounded_up_far,
        empty_blocks_are_distinct,
        null_is_accepted,
        impossible_sizes_fail_and_lose_nothing,
        bad_alignments_are_refused,
        usable_bytes_belong_to_their_block,
        every_alignment_goes_with_every_size,
        calloc_clears_used_memory,
        realloc_goes_from_any_size_to_any,
        a_giant_is_a_block_like_any_other,
        success_leaves_errno_alone,
        trim_gives_memory_back,
        blocks_pass_between_threads,
    };
    for (size_t i = 0; i < COUNT(tests); i++) {
        uint64_t before = stats().live;
        tests[i]();
        malloc_trim(0);
        /* The C library keeps a few blocks for streams and threads. */
        CHECK(stats().live < before + 32 * KIB);
    }
}
