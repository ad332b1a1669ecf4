// The contracts of new and delete. Also built as a library, which loader.c opens.

#include "check.h"

#include <initializer_list>
#include <new>
#include <numaheap.h>

using std::nothrow;

constexpr std::align_val_t wide{4096};

struct Form {
    void *(*allocate)(size_t);
    void (*release)(void *, size_t);
    size_t alignment;
    bool throws;
};

#define FORM(allocate, release, alignment, throws) \
    Form { [](size_t n) { return allocate; }, [](void *p, [[maybe_unused]] size_t n) { release; }, alignment, throws }

const Form forms[] = {
    FORM(operator new(n), operator delete(p), 16, true),
    FORM(operator new(n), operator delete(p, n), 16, true),
    FORM(operator new(n, nothrow), operator delete(p, nothrow), 16, false),
    FORM(operator new[](n), operator delete[](p), 16, true),
    FORM(operator new[](n), operator delete[](p, n), 16, true),
    FORM(operator new[](n, nothrow), operator delete[](p, nothrow), 16, false),
    FORM(operator new(n, wide), operator delete(p, wide), 4096, true),
    FORM(operator new(n, wide), operator delete(p, n, wide), 4096, true),
    FORM(operator new(n, wide, nothrow), operator delete(p, wide, nothrow), 4096, false),
    FORM(operator new[](n, wide), operator delete[](p, wide), 4096, true),
    FORM(operator new[](n, wide), operator delete[](p, n, wide), 4096, true),
    FORM(operator new[](n, wide, nothrow), operator delete[](p, wide, nothrow), 4096, false),
};

static uint64_t live() {
    numaheap_stats_t stats;
    CHECK(numaheap_stats(&stats, sizeof stats) == 0);
    return stats.live;
}

// Whether the form fails in the way that it should.
static bool fails(const Form &form, size_t size) {
    try {
        return !form.allocate(size) && !form.throws;
    } catch (const std::bad_alloc &) {
        return form.throws;
    }
}

static void allocates_and_frees(const Form &form) {
    for (size_t size : {size_t{0}, size_t{1}, 5 * KIB, MIB, 33 * MIB}) {
        void *first = form.allocate(size), *second = form.allocate(size);
        CHECK(is_aligned(first, form.alignment) && is_aligned(second, form.alignment) && first != second);
        memset(first, 1, size < MIB ? size : MIB);
        uint64_t before = live();
        form.release(first, size);
        form.release(second, size);
        CHECK(size < MIB || live() < before - size);
    }
    form.release(nullptr, 0);
}

static int calls;
static void *hoard;

static void fails_after_asking_the_handler(const Form &form) {
    CHECK(fails(form, TOO_MUCH) && fails(form, SIZE_MAX) && fails(form, SIZE_MAX - 100));

    calls = 0;
    std::set_new_handler([] {
        if (++calls == 3) std::set_new_handler(nullptr);
    });
    CHECK(fails(form, TOO_MUCH) && calls == 3);

    std::set_new_handler([] { throw std::bad_array_new_length(); });
    CHECK(fails(form, TOO_MUCH));
    std::set_new_handler(nullptr);
}

// Needs NUMAHEAP_LIMIT=256M.
static void succeeds_once_the_handler_makes_room(const Form &form) {
    CHECK((hoard = malloc(160 * MIB)) && fails(form, 160 * MIB));
    std::set_new_handler([] {
        CHECK(hoard);
        free(hoard);
        hoard = nullptr;
    });
    void *block = form.allocate(160 * MIB);
    CHECK(is_aligned(block, form.alignment) && !hoard);
    form.release(block, 160 * MIB);
    std::set_new_handler(nullptr);
}

static void throws_when_not_even_the_exception_fits() {
    void *list = nullptr;
    for (size_t size = 64 * MIB; size >= sizeof list; size /= 2) {
        try {
            for (;;) list = new (operator new(size)) void *(list);
        } catch (const std::bad_alloc &) {
            CHECK(list);
        }
    }
    while (void *block = list) {
        list = *static_cast<void **>(block);
        operator delete(block);
    }
}

// A process's first blocks may be of a larger class than the size that `delete` is given.
static void frees_one_of_the_first_blocks(const Form &form) {
    uint64_t before = live();
    form.release(form.allocate(24), 24);
    CHECK(live() == before);
}

extern "C" void test_operators() {
    for (const char *name : {"_Znwm", "_Znam", "_ZdlPv", "_ZdlPvm", "_ZnwmSt11align_val_t", "_ZnwmRKSt9nothrow_t"}) {
        CHECK(is_ours(name));
    }
    for (const Form &form : forms) {
        allocates_and_frees(form);
        fails_after_asking_the_handler(form);
        succeeds_once_the_handler_makes_room(form);
    }
    throws_when_not_even_the_exception_fits();
}

int main() {
    for (const Form &form : forms) frees_one_of_the_first_blocks(form);
    test_operators();
}
