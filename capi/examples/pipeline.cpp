// The 8 MiB pipeline on TBB: one stage grows a vector to 6-8 MiB, record by record, and the next
// reads and drops it, on whichever thread is free. It knows nothing of numaheap.
//
//     g++ -O2 capi/examples/pipeline.cpp -ltbb -o pipeline
//     ./pipeline
//     numaheap run -- ./pipeline
//
// It prints a checksum, and on standard error its time and page faults.

#include <sys/resource.h>
#include <tbb/info.h>
#include <tbb/parallel_pipeline.h>

#include <array>
#include <chrono>
#include <cstdint>
#include <iostream>
#include <vector>

namespace {

using Record = std::array<std::uint64_t, 512>;
using Chunk = std::vector<Record>;

constexpr std::size_t chunks = 512;
constexpr std::size_t records_max = (8 << 20) / sizeof(Record);
constexpr std::size_t words_per_cache_line = 8;
constexpr std::size_t in_flight_per_thread = 2;

Chunk produce(std::size_t number) {
    // A prime stride gives unlike lengths, and the same ones in every run.
    const std::size_t records = records_max - number * 7919 % (records_max / 4);
    Chunk chunk;
    Record record;
    record.fill(number);
    while (chunk.size() < records) {
        record[0] = chunk.size();
        chunk.push_back(record);
    }
    return chunk;
}

std::uint64_t consume(Chunk chunk) {
    std::uint64_t sum = 0;
    for (const Record &record : chunk) {
        for (std::size_t word = 0; word < record.size(); word += words_per_cache_line) {
            sum += record[word];
        }
    }
    return sum;
}

}  // namespace

int main() {
    using tbb::filter_mode;
    const auto start = std::chrono::steady_clock::now();

    std::size_t next = 0;
    std::uint64_t checksum = 0;
    const auto count = [&](tbb::flow_control &flow) {
        if (next == chunks) flow.stop();
        return next++;
    };
    const auto collect = [&](Chunk chunk) { checksum = checksum * 31 + consume(std::move(chunk)); };
    tbb::parallel_pipeline(
        in_flight_per_thread * tbb::info::default_concurrency(),
        tbb::make_filter<void, std::size_t>(filter_mode::serial_in_order, count) &
            tbb::make_filter<std::size_t, Chunk>(filter_mode::parallel, &produce) &
            tbb::make_filter<Chunk, void>(filter_mode::serial_in_order, collect));

    const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
    rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    std::cout << "checksum " << checksum << '\n';
    std::cerr << chunks << " chunks in " << time.count() << " ms, with " << usage.ru_minflt << " page faults\n";
}
