/* Asking for a node from C. With one node, this shows only that the calls work: .ci/guest has two. */

#include <numaheap.h>
#include <sched.h>
#include <sys/syscall.h>

#include "check.h"

static const size_t SIZES[] = {24, 100, 700, 5 * KIB, 200 * KIB, MIB, 9 * MIB, 40 * MIB, 64 * KIB, 10};

static int here, there;

static int kernels_node(const void *address) {
    int node = -1;
    return syscall(SYS_move_pages, 0, 1, &address, NULL, &node, 0) == 0 ? node : numaheap_node_of(address);
}

static int lies_on(char *block, size_t size, int node) {
    block[size / 2] = block[size - 1] = 1;
    return kernels_node(block + size / 2) == node && kernels_node(block + size - 1) == node;
}

static void allocates_on(int node) {
    for (size_t i = 0; i < COUNT(SIZES); i++) {
        char *block = i % 2 ? malloc(SIZES[i]) : calloc(1, SIZES[i]);
        CHECK(lies_on(block, SIZES[i], node));
        free(block);
    }
}

static void scopes_nest(void) {
    int outer, inner, last;
    CHECK(numaheap_set_placement(there, &outer) == 0 && outer == NUMAHEAP_PLACE_DEFAULT);
    allocates_on(there);
    CHECK(numaheap_set_placement(NUMAHEAP_PLACE_INTERLEAVE, &inner) == 0 && inner == there);
    CHECK_FAILS(numaheap_set_placement(999, &last), -1, EINVAL);
    CHECK_FAILS(numaheap_set_placement(-3, NULL), -1, EINVAL);
    CHECK(numaheap_set_placement(inner, &last) == 0 && last == NUMAHEAP_PLACE_INTERLEAVE);
    allocates_on(there);
    CHECK(numaheap_set_placement(outer, NULL) == 0);
    allocates_on(here);
}

static void realloc_keeps_the_node(void) {
    char *block = numaheap_alloc_on_node(8, there);
    strcpy(block, "ab");
    for (size_t i = 0; i < COUNT(SIZES); i++) {
        CHECK((block = realloc(block, SIZES[i])) && !strcmp(block, "ab") && lies_on(block, SIZES[i], there));
    }
    free(block);
}

static void a_reserve_is_made_on_its_node(void) {
    numaheap_stats_t stats;
    numaheap_trim();
    CHECK(numaheap_reserve_on(there, 32 * MIB) == 0);
    CHECK(numaheap_node_stats(there, &stats, sizeof stats) == 0 && stats.idle >= 32 * MIB);
    char *untouched = numaheap_alloc_on_node(16 * MIB, there);
    CHECK(kernels_node(untouched + 8 * MIB) == there);
    CHECK_FAILS(numaheap_reserve_on(999, MIB), -1, EINVAL);
    CHECK_FAILS(numaheap_reserve_on(there, TOO_MUCH), -1, ENOMEM);
}

int main(void) {
    cpu_set_t cpu;
    CPU_ZERO(&cpu);
    CPU_SET(sched_getcpu(), &cpu);
    CHECK(sched_setaffinity(0, sizeof cpu, &cpu) == 0);
    char *large = memset(malloc(4 * MIB), 1, 4 * MIB);
    there = here = kernels_node(large + MIB);
    for (int node = 0; node < 8; node++) {
        numaheap_stats_t stats;
        if (node != here && numaheap_node_stats(node, &stats, sizeof stats) == 0) there = node;
    }
    scopes_nest();
    realloc_keeps_the_node();
    a_reserve_is_made_on_its_node();
    printf("from node %d on node %d\n", here, there);
    return 0;
}
