// What the C and C++ workloads share. Each takes `[PERCENT [THREADS]]`, where PERCENT scales the
// work, and prints a checksum of all that it read back.
#pragma once

#include <inttypes.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_THREADS = 1024 };

typedef struct {
    long percent;
    long threads;
} Scale;

static inline void fail(const char *message) {
    fprintf(stderr, "%s\n", message);
    exit(2);
}

static inline long number(const char *text, long most) {
    char *end;
    long value = strtol(text, &end, 10);
    if (*end || value < 1 || value > most) fail("arguments: [PERCENT, 1 to 100000 [THREADS, 1 to 1024]]");
    return value;
}

// By default, the whole work on a thread for each CPU that the process may use.
static inline Scale read_scale(int argc, char **argv) {
    cpu_set_t cpus;
    Scale scale = {100, sched_getaffinity(0, sizeof cpus, &cpus) ? MAX_THREADS : CPU_COUNT(&cpus)};
    if (argc > 1) scale.percent = number(argv[1], 100000);
    if (argc > 2) scale.threads = number(argv[2], MAX_THREADS);
    return scale;
}

static inline void *present(void *block) {
    if (!block) fail("out of memory");
    return block;
}

static inline pthread_t start(void *(*work)(void *), void *argument) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, work, argument)) fail("cannot start a thread");
    return thread;
}

// What the thread returned, as a number.
static inline uint64_t finish(pthread_t thread) {
    void *result;
    pthread_join(thread, &result);
    return (uintptr_t)result;
}

// A number below `limit`, from a linear congruential generator.
static inline uint32_t below(uint64_t *state, uint32_t limit) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (*state >> 32) * limit >> 32;
}

static inline int report(uint64_t checksum) {
    return printf("%016" PRIx64 "\n", checksum) < 0;
}
