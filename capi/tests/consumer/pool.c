/* Takes pinned memory, and keeps glibc's malloc. */

#define _GNU_SOURCE
#include "check.h"

#include <numaheap.h>

int main(void) {
    numaheap_pool *pool = numaheap_pool_create(0, NUMAHEAP_ANY_NODE, NUMAHEAP_NO_GPU);
    CHECK(pool && numaheap_pinned_alloc(pool, KIB) && !is_ours("malloc"));
}
