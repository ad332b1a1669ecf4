/* Allocates and fills 64 MiB in chunks, frees it, and prints what the kernel saw as NAME=VALUE.
 * Given an argument, it then waits up to 8 s for the memory to go back. */

#include "check.h"

/* The number after `name` in a file of /proc. */
static long field(const char *path, const char *name) {
    char text[8192] = "";
    FILE *file = fopen(path, "r");
    CHECK(file && fread(text, 1, sizeof text - 1, file) && !fclose(file) && strstr(text, name));
    return atol(strstr(text, name) + strlen(name));
}

static long resident_mib(void) {
    return field("/proc/self/smaps_rollup", "Anonymous:") / 1024;
}

int main(int count, char **arguments) {
    (void)arguments;
    printf("at_start=%ld\n", resident_mib());
    void *chunks[8];
    size_t got = 0;
    while (got < COUNT(chunks) && (chunks[got] = malloc(8 * MIB))) got++;
    printf("chunks=%zu\nunwritten=%ld\n", got, resident_mib());
    for (size_t i = 0; i < got; i++) memset(chunks[i], 1, 8 * MIB);
    printf("huge=%ld\n", field("/proc/self/smaps_rollup", "AnonHugePages:") / 1024);
    printf("threads=%ld\n", field("/proc/self/status", "Threads:"));
    for (size_t i = 0; i < got; i++) free(chunks[i]);
    /* Less than the default decay. */
    for (int tries = 0; count > 1 && tries < 80 && resident_mib() > 16; tries++) usleep(100000);
    printf("at_end=%ld\n", resident_mib());
}
