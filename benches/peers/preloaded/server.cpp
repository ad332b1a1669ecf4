// A server whose blocks of 8 to 1,000 bytes outlive their threads. A worker replaces blocks at
// random, starts a successor that inherits them, and ends. With SIZED it uses `new` and sized
// `delete`, and otherwise `malloc` and `free`.
#include <semaphore.h>

#include <new>
#include <utility>
#include <vector>

#include "workload.h"

namespace {

constexpr uint32_t BLOCKS = 5000, GENERATIONS = 40, SMALLEST = 8, LARGEST = 1000;

// By each worker.
long replacements = 500000;
sem_t served;

struct Block {
    uint64_t *start;
    size_t size;
};

Block take(uint64_t &random) {
    size_t size = SMALLEST + below(&random, LARGEST - SMALLEST + 1);
#ifdef SIZED
    auto *start = static_cast<uint64_t *>(operator new(size));
#else
    auto *start = static_cast<uint64_t *>(present(malloc(size)));
#endif
    *start = random;
    return {start, size};
}

uint64_t give_back(Block block) {
    uint64_t content = *block.start;
#ifdef SIZED
    operator delete(block.start, block.size);
#else
    free(block.start);
#endif
    return content;
}

// What a worker hands to its successor.
struct Estate {
    Block *blocks;
    uint64_t random, sum;
    uint32_t generation;
};

void *serve(void *inherited) {
    auto &estate = *static_cast<Estate *>(inherited);
    auto [blocks, random, sum, generation] = estate;
    for (long left = replacements; left > 0; left--) {
        Block &block = blocks[below(&random, BLOCKS)];
        sum += give_back(block);
        block = take(random);
    }
    estate = {blocks, random, sum, ++generation};
    if (generation < GENERATIONS) {
        pthread_detach(start(serve, inherited));
    } else {
        sem_post(&served);
    }
    return nullptr;
}

}  // namespace

int main(int argc, char **argv) {
    Scale scale = read_scale(argc, argv);
    replacements = replacements * scale.percent / 100;
    sem_init(&served, 0, 0);

    // Shuffled, so that neighbouring blocks belong to different workers.
    uint64_t random = 1, sum = 0;
    std::vector<Block> blocks(BLOCKS * scale.threads);
    for (size_t i = 0; i < blocks.size(); i++) {
        blocks[i] = take(random);
        std::swap(blocks[i], blocks[below(&random, i + 1)]);
    }

    std::vector<Estate> estates;
    for (long i = 0; i < scale.threads; i++) estates.push_back({&blocks[i * BLOCKS], random + i, 0, 0});
    for (Estate &estate : estates) pthread_detach(start(serve, &estate));
    for (long i = 0; i < scale.threads; i++) sem_wait(&served);

    for (Estate &estate : estates) sum += estate.sum;
    for (Block block : blocks) sum += give_back(block);
    return report(sum);
}
