/* Wraps the C library as tracers and libfaketime do: with thread-local storage, and allocating. */

#include <dlfcn.h>
#include <stdlib.h>
#include <time.h>

static __thread volatile int calls;

static void *trace(const char *name) {
    if (calls++) abort();
    free(malloc(3 << 20));
    calls--;
    return dlsym(RTLD_NEXT, name);
}

int clock_gettime(clockid_t clock, struct timespec *time) {
    return ((int (*)(clockid_t, struct timespec *))trace("clock_gettime"))(clock, time);
}

long syscall(long number, long a, long b, long c, long d, long e, long f) {
    return ((long (*)(long, ...))trace("syscall"))(number, a, b, c, d, e, f);
}

long sysconf(int name) {
    return ((long (*)(int))trace("sysconf"))(name);
}
