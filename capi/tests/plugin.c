/* A library for loader.c, with so much thread-local data that the loader allocates a chunk for it. */

#include "check.h"

static __thread char scratch[MIB];
static void *held;

__attribute__((constructor)) static void at_load(void) {
    CHECK((held = malloc(40 * MIB)));
}

__attribute__((destructor)) static void at_unload(void) {
    free(held);
}

void *use_scratch(void *unused) {
    CHECK(is_all(scratch, 0, sizeof scratch));
    memset(scratch, 1, sizeof scratch);
    return unused;
}
