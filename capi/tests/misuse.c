/* Commits the misuse that its argument names, for the checked library to catch. */

#include "check.h"

#include <malloc.h>

int main(int count, char **arguments) {
    CHECK(count == 3);
    const char *misuse = arguments[1];
    size_t size = atol(arguments[2]);
    char *block = malloc(size), on_stack[32];
    void (*free_sized)(void *, size_t) = dlsym(RTLD_DEFAULT, "free_sized");
    void (*free_aligned_sized)(void *, size_t, size_t) = dlsym(RTLD_DEFAULT, "free_aligned_sized");
    void (*delete_sized)(void *, size_t) = dlsym(RTLD_DEFAULT, "_ZdlPvm");

#define CASE(name) if (strcmp(misuse, name) == 0)
    CASE("none") free_sized(memset(block, 1, malloc_usable_size(block)), size);
    CASE("double-free") free(block), free(block);
    CASE("realloc-freed") free(block), block = realloc(block, 2 * size);
    CASE("size-of-freed") free(block), malloc_usable_size(block);
    CASE("foreign") free(on_stack);
    CASE("interior") free(block + 16);
    CASE("wrong-size") free_sized(block, size - 1);
    CASE("wrong-alignment") free_aligned_sized(block, 4096, size);
    CASE("wrong-delete") delete_sized(block, size + 8);
    CASE("overflow") block[size] = 1, free(block);
    CASE("overflow-kept") block[size] = 1;
    CASE("write-after-free") free(block), block[8] = 1;
}
