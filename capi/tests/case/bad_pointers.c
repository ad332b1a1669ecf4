/* The plain build stops where glibc does, with a line that says why. */

#include "case.h"

static const size_t SIZES[] = {16, 100, 3000, 100 * KIB, 3 * MIB, 64 * MIB};

/* glibc has unmapped a large block by its second free, and then dies without a word. */
static void stops(void (*misuse)(size_t), size_t size, const char *words) {
    int ends[2], status;
    char line[256] = "";
    CHECK(!pipe(ends));
    pid_t child = fork();
    if (child == 0) dup2(ends[1], 2), misuse(size), _exit(0);
    CHECK(!close(ends[1]) && waitpid(child, &status, 0) == child);
    read(ends[0], line, sizeof line - 1);
    close(ends[0]);
    bool says_so = WTERMSIG(status) == SIGABRT && strncmp(line, "numaheap: ", 10) == 0 && strstr(line, words);
    if (WIFSIGNALED(status) && (says_so || !is_ours("malloc"))) return;
    dprintf(2, "with %zu bytes: status %d, '%s'\n", size, status, line);
    _exit(1);
}

static void free_twice(size_t size) {
    void *block = filled(size);
    filled(size);
    free(block);
    free(block);
}

CASE(double_free, DEFAULTS, NO_HELPER) {
    /* A block whose pages are gone can't be told from one that never was. */
    for (size_t i = 0; i < COUNT(SIZES); i++) stops(free_twice, SIZES[i], SIZES[i] > 32 * MIB ? "free" : "double free");
}

static void *take_on_another_thread(void *size) {
    return filled((size_t)size);
}

/* The thread has a bin of its own for the size, which the first free fills. */
static void free_anothers_twice(size_t size) {
    pthread_t thread;
    void *block;
    filled(size);
    CHECK(!pthread_create(&thread, NULL, take_on_another_thread, (void *)size) && !pthread_join(thread, &block));
    free(block);
    free(block);
}

CASE(double_free_of_another_threads_block, DEFAULTS) {
    for (size_t size = 64; size <= 256 * KIB; size *= 4) stops(free_anothers_twice, size, "double free");
}

static void free_twice_and_sleep(size_t size) {
    void *first = taken(size), *second = taken(size), **others = fill_many(50, size);
    /* The bin now has room for all three frees. */
    free_many(others, 20);
    for (int i = 0; i < 20; i++) taken(size);
    free(first), free(second), free(first);
    free(filled(40 * MIB));
    sleep(20);
}

CASE(double_free_that_the_helper_finds, QUICK_DECAY) {
    stops(free_twice_and_sleep, 200, "free");
}

static void *foreign(size_t kind, char *on_stack) {
    static _Alignas(16) char in_data[64];
    char *mapped = mmap(NULL, 2 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    filled(100);
    return (char *[]){on_stack + 16, in_data + 16, mapped + PAGE}[kind];
}

static void free_foreign(size_t kind) {
    free(foreign(kind, (_Alignas(16) char[64]){0}));
}

static void realloc_foreign(size_t kind) {
    realloc(foreign(kind, (_Alignas(16) char[64]){0}), 100);
}

CASE(foreign_pointer, DEFAULTS) {
    for (size_t kind = 0; kind < 3; kind++) stops(free_foreign, kind, "pointer"), stops(realloc_foreign, kind, "pointer");
}

static void free_interior(size_t size) {
    free((char *)calloc(1, size) + (size > 32 ? 32 : 8));
}

CASE(interior_pointer, DEFAULTS) {
    for (size_t i = 0; i < COUNT(SIZES); i++) stops(free_interior, SIZES[i], "pointer");
}
