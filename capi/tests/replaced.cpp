// A program that replaces only the basic operators sees the calls of all the others.

#include "check.h"

#include <new>

static int news, deletes;

void *operator new(size_t size) {
    if (size == TOO_MUCH) throw std::bad_alloc();
    news++;
    return static_cast<char *>(malloc(size + 16)) + 16;
}

void operator delete(void *block) noexcept {
    deletes++;
    free(static_cast<char *>(block) - 16);
}

int main() {
    CHECK(is_ours("_Znam") && is_ours("_ZdlPvm"));
    operator delete(operator new(8), 8);
    operator delete(operator new(8, std::nothrow), std::nothrow);
    operator delete[](operator new[](8));
    operator delete[](operator new[](8), 8);
    operator delete[](operator new[](8, std::nothrow), std::nothrow);
    CHECK(news == 5 && deletes == 5);
    CHECK(!operator new(TOO_MUCH, std::nothrow) && !operator new[](TOO_MUCH, std::nothrow));
}
