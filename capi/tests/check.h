/* What the test programs share. Each is built with -fno-builtin, so that every call is made. */

#ifndef CHECK_H
#define CHECK_H

#include <dlfcn.h>
#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define GIB ((size_t)1 << 30)

/* Less than PTRDIFF_MAX, and more than any address space. */
#define TOO_MUCH ((size_t)1 << 62)

#define COUNT(array) (sizeof(array) / sizeof *(array))

#define CHECK(condition)                                                      \
    do {                                                                      \
        if (!(condition)) {                                                   \
            dprintf(2, "%s:%d: not so: %s\n", __FILE__, __LINE__, #condition); \
            _exit(1);                                                         \
        }                                                                     \
    } while (0)

#define CHECK_FAILS(call, result, code) CHECK((errno = 0, (call) == (result) && errno == (code)))

static inline int is_aligned(const void *block, size_t alignment) {
    return block && (uintptr_t)block % alignment == 0;
}

static inline int is_all(const void *block, int byte, size_t size) {
    const unsigned char *bytes = (const unsigned char *)block;
    return size == 0 || (bytes[0] == byte && memcmp(bytes, bytes + 1, size - 1) == 0);
}

/* Whether the loader has bound this name to libnumaheap.so. */
static inline int is_ours(const char *name) {
    Dl_info info;
    return dladdr(dlsym(RTLD_DEFAULT, name), &info) && strstr(info.dli_fname, "libnumaheap.so");
}

static inline int ends_well(pid_t child) {
    int status;
    return waitpid(child, &status, 0) == child && status == 0;
}

#endif
