/* A filter that kills at any call outside systemd's lists does not kill the program. */

#include "case.h"
#include "confine.h"

#include <numaheap.h>

#define OURS(name) ((__typeof__(&name))dlsym(RTLD_DEFAULT, #name))

/* Or the cases below would prove nothing. */
CASE(filter_kills, SERVICE, HARDENED) {
    long calls[] = {SYS_mincore, SYS_mbind};
    for (int i = 0; i < 2; i++) {
        int status;
        if (fork() == 0) syscall(calls[i], 0, 0, 0, 0, 0, 0), _exit(0);
        wait(&status);
        CHECK((WTERMSIG(status) == SIGSYS) == (i == 0 || strstr(getenv("FILTER"), "~@resources")));
    }
}

static void *use_every_path(void *unused) {
    for (size_t size = 8; size <= 8 * MIB; size *= 4) {
        free_many(fill_many(3, size), 3);
        free(calloc(size, 1));
        free(aligned_alloc(64 * KIB, size));
    }
    char *block = filled(40 * MIB);
    for (size_t size = 80 * MIB; size < GIB; size *= 2) CHECK((block = realloc(block, size)));
    free(block);
    free(calloc(40, MIB));
    return unused;
}

static void use_the_heap(void) {
    use_every_path(NULL);
    on_threads(2, use_every_path);
    IN_CHILD use_every_path(NULL);
    malloc_trim(0);
    free_many(fill_many(64, MIB), 64);
    if (is_ours("malloc")) EVENTUALLY(resident_mib() < 16);
}

CASE(heap_in_a_sandbox, QUICK_DECAY " " SERVICE, QUICK_DECAY " " SERVICE ",~@resources",
     QUICK_DECAY " " HARDENED " NUMAHEAP_HELPER=cpu:0 NUMAHEAP_PLACEMENT=0 NUMAHEAP_RESERVE=8M NUMAHEAP_PREFAULT=on",
     QUICK_DECAY " " HARDENED " NUMAHEAP_PLACEMENT=interleave") {
    use_the_heap();
}

/* Daemons such as sshd and QEMU do so once they have started. */
CASE(program_confines_itself, QUICK_DECAY) {
    free_many(fill_many(48, MIB), 48);
    confine("@system-service,~@resources");
    use_the_heap();
}

CASE(nodes_in_a_sandbox, SERVICE, SERVICE ",~@resources") {
    needs_numaheap();
    int node = OURS(numaheap_node_of)(filled(MIB));
    CHECK(node >= 0);
    void *block = OURS(numaheap_alloc_on_node)(8 * MIB, node);
    CHECK(block && OURS(numaheap_node_of)(memset(block, 1, 8 * MIB)) == node);
    CHECK(!OURS(numaheap_reserve)(16 * MIB));
}

CASE(pool_in_a_sandbox, SERVICE, SERVICE ",~@resources") {
    needs_numaheap();
    for (int node = NUMAHEAP_ANY_NODE; node <= 0; node++) {
        numaheap_pool *pool = OURS(numaheap_pool_create)(geteuid() ? 4 * MIB : 0, node, NUMAHEAP_NO_GPU);
        CHECK(pool);
        /* The second is large enough for several threads to prefault it. */
        for (size_t size = KIB; size <= (geteuid() ? KIB : 64 * MIB); size <<= 16) {
            numaheap_buffer *buffer = OURS(numaheap_pool_alloc)(pool, size);
            CHECK(buffer && read_number("/proc/self/status", "VmLck:") > 0);
            memset(OURS(numaheap_buffer_data)(buffer), 1, size);
            OURS(numaheap_buffer_free)(buffer);
        }
        OURS(numaheap_pool_trim)(pool);
        OURS(numaheap_pool_destroy)(pool);
    }
}
