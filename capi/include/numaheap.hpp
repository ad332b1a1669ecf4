// numaheap.hpp: the pinned pool of numaheap.h, which says what each call does, for C++17 and later.
//
// Link with -lnumaheap_pool or -lnumaheap. Allocations throw numaheap::bad_alloc in a shortage, and
// any other failure is a std::system_error with the errno and the message of the C function.

#ifndef NUMAHEAP_HPP
#define NUMAHEAP_HPP

#include "numaheap.h"

#include <cerrno>
#include <chrono>
#include <cstddef>
#include <memory>
#include <memory_resource>
#include <new>
#include <stdexcept>
#include <system_error>
#include <utility>

namespace numaheap {

class bad_alloc : public std::bad_alloc {
public:
    explicit bad_alloc(const char *message) : message_(message) {}
    const char *what() const noexcept override { return message_.what(); }

private:
    std::runtime_error message_;  // A string that can be copied without throwing.
};

namespace detail {

[[noreturn]] inline void fail() {
    const int code = errno;
    if (code == ENOMEM || code == ETIMEDOUT) throw bad_alloc(numaheap_last_error());
    throw std::system_error(code, std::generic_category(), numaheap_last_error());
}

inline void check(int status) {
    if (status != 0) fail();
}

template <class T>
T *check(T *result) {
    if (!result) fail();
    return result;
}

template <auto end>
struct ends_with {
    template <class T>
    void operator()(T *handle) const noexcept {
        end(handle);
    }
};

}  // namespace detail

// Pinned bytes. Destroying it is numaheap_buffer_free, so a copy that is still running is safe.
class buffer {
public:
    buffer() noexcept = default;
    explicit buffer(numaheap_buffer *handle) noexcept : handle_(handle) {}

    std::byte *data() const noexcept { return static_cast<std::byte *>(numaheap_buffer_data(get())); }
    std::size_t size() const noexcept { return numaheap_buffer_size(get()); }
    std::byte *begin() const noexcept { return data(); }
    std::byte *end() const noexcept { return data() + size(); }

    // Frees it for reuse at once. No device may touch it again.
    void free_now() noexcept { numaheap_buffer_free_now(release()); }

    numaheap_buffer *get() const noexcept { return handle_.get(); }
    [[nodiscard]] numaheap_buffer *release() noexcept { return handle_.release(); }

private:
    std::unique_ptr<numaheap_buffer, detail::ends_with<numaheap_buffer_free>> handle_;
};

struct pool_options : numaheap_pool_options_t {
    pool_options() noexcept : numaheap_pool_options_t NUMAHEAP_POOL_OPTIONS_INIT {}
};

// Copies share one pool. Buffers and streams may outlive them all.
class pool {
public:
    explicit pool(const numaheap_pool_options_t &options = pool_options())
        : pool(numaheap_pool_create_with(&options, sizeof options)) {}

    static pool for_gpu(int gpu, std::size_t max_size = 0) {
        return pool(numaheap_pool_create(max_size, NUMAHEAP_ANY_NODE, gpu));
    }

    [[nodiscard]] buffer alloc(std::size_t size, std::chrono::milliseconds timeout = {}) const {
        // A deadline that has passed must not turn into NUMAHEAP_FOREVER.
        const auto timeout_ms = timeout.count() < 0 ? 0 : timeout.count();
        return buffer(detail::check(numaheap_pool_alloc_timeout(get(), size, timeout_ms)));
    }

    void reserve(std::size_t bytes) const { detail::check(numaheap_pool_reserve(get(), bytes)); }
    void trim() const noexcept { numaheap_pool_trim(get()); }

    numaheap_pool_stats_t stats() const {
        numaheap_pool_stats_t stats;
        detail::check(numaheap_pool_stats(get(), &stats, sizeof stats));
        return stats;
    }

    numaheap_pool *get() const noexcept { return handle_.get(); }

private:
    explicit pool(numaheap_pool *created) : handle_(detail::check(created), numaheap_pool_destroy) {}

    std::shared_ptr<numaheap_pool> handle_;
};

// A cudaStream_t joined to a pool. Destroy this before that.
class stream {
public:
    stream(const pool &pool, void *cuda_stream)
        : handle_(detail::check(numaheap_stream_create(pool.get(), cuda_stream))) {}

    void release(buffer &&used) const { detail::check(numaheap_stream_release(get(), used.release())); }

    void upload(void *device, const void *host, std::size_t size) const {
        detail::check(numaheap_stream_upload(get(), device, host, size));
    }

    void download(void *host, const void *device, std::size_t size) const {
        detail::check(numaheap_stream_download(get(), host, device, size));
    }

    numaheap_stream *get() const noexcept { return handle_.get(); }

private:
    std::unique_ptr<numaheap_stream, detail::ends_with<numaheap_stream_destroy>> handle_;
};

// For std::pmr containers. What they free is safe from reuse under a copy, as with a buffer.
class memory_resource : public std::pmr::memory_resource {
public:
    explicit memory_resource(numaheap::pool pool) noexcept : pool_(std::move(pool)) {}

private:
    void *do_allocate(std::size_t size, std::size_t alignment) override {
        return detail::check(numaheap_pinned_aligned_alloc(pool_.get(), alignment, size, 0));
    }

    void do_deallocate(void *pointer, std::size_t, std::size_t) override { numaheap_pinned_free(pointer); }

    bool do_is_equal(const std::pmr::memory_resource &other) const noexcept override { return this == &other; }

    numaheap::pool pool_;
};

}  // namespace numaheap

#endif
