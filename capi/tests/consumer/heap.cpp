// The heap serves this program, the C library and the C++ library, however it was linked.

#include "check.h"

#include <new>
#include <numaheap.h>
#include <string>
#include <thread>

static uint64_t live() {
    numaheap_stats_t stats;
    CHECK(numaheap_stats(&stats, sizeof stats) == 0);
    return stats.live;
}

int main() {
    std::string text;
    std::thread([&] { text.assign(8 * MIB, 'x'); }).join();
    CHECK(live() >= 8 * MIB);
    char *volatile copy = strdup(text.c_str());
    CHECK(live() >= 16 * MIB);
    free(copy);
    CHECK(live() < 16 * MIB);

    try {
        CHECK(!operator new(TOO_MUCH) && false);
    } catch (const std::bad_alloc &) {
    }

    CHECK(setuid(getuid()) == 0);
    pid_t child = fork();
    if (child == 0) _exit((text + text).size() != 16 * MIB);
    CHECK(ends_well(child));
}
