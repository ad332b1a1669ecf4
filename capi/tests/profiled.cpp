// A program whose heap profiles are known: profiled [FILE]. It writes one of its own to the file.
#include <numaheap.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

namespace shop {

struct Index {
    std::vector<char *> rows;
    void load(int count);
};

// 64 MiB in small blocks, which stay.
__attribute__((noinline)) void Index::load(int count) {
    for (int i = 0; i < count; i++) rows.push_back(new char[4096]);
}

// 96 MiB in chunks that have gone by the exit, the first of them after `realloc`.
template <class T> __attribute__((noinline)) void sort_in_passing() {
    void *runs[12] = {malloc(1 << 20)};
    for (auto &run : runs) run = realloc(run, sizeof(T) << 20);
    for (auto run : runs) free(run);
}

// 32 MiB through the standard library.
__attribute__((noinline)) std::vector<long> *tabulate() { return new std::vector<long>(4 << 20); }

}  // namespace shop

int main(int count, char **arguments) {
    auto *index = new shop::Index;
    std::thread([&] { index->load(16384); }).join();
    for (int round = 0; round < 3; round++) shop::sort_in_passing<double>();
    shop::tabulate();
    if (count > 1 && numaheap_write_profile(arguments[1]) != 0) {
        return errno == ENOTSUP && strstr(numaheap_last_error(), "NUMAHEAP_PROFILE") ? 3 : 4;
    }
}
