/* Puts a StarPU program's pinned memory in a pool, with no change to the program.
 *
 *     cc -shared -fPIC capi/examples/starpu.c -Icapi/include $(pkg-config --cflags --libs starpu-1.3) \
 *         -Ltarget/release -lnumaheap_pool -o starpu_pool.so
 *     LD_LIBRARY_PATH=target/release LD_PRELOAD=./starpu_pool.so PROGRAM
 *
 * In a program of your own, make the same call before starpu_init.
 */

#include <numaheap_starpu.h>
#include <stdio.h>

__attribute__((constructor)) static void use_a_pool(void) {
    if (numaheap_starpu_use(numaheap_pool_create(0, NUMAHEAP_ANY_NODE, 0)) != 0) {
        fprintf(stderr, "no pinned pool: %s\n", numaheap_last_error());
        exit(1);
    }
}
