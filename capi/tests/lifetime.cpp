// The heap works from before the first constructor until after the last destructor, of the process
// and of each thread. Needs NUMAHEAP_LIMIT=256M. Prints the stages that it has passed.

#include "check.h"

#include <pthread.h>
#include <thread>
#include <vector>

static void use_heap() {
    for (size_t size : {size_t{24}, 5 * KIB, MIB, 40 * MIB}) {
        void *block = calloc(1, size);
        CHECK(block && (block = realloc(block, size + size / 2)) && is_all(block, 0, 24));
        free(block);
    }
    CHECK_FAILS(malloc(300 * MIB), nullptr, ENOMEM);
}

static void stage(const char *name) {
    use_heap();
    dprintf(1, "%s ", name);
}

[[gnu::section(".preinit_array"), gnu::used]] static void (*const preinit)() = [] { stage("preinit"); };

struct Object {
    const char *last_stage;
    std::vector<int> held = std::vector<int>(1000, 7);
    ~Object() {
        CHECK(held[999] == 7);
        stage(last_stage);
    }
};

static Object global{(stage("constructor"), "destructor")};

[[gnu::destructor]] static void fini() {
    stage("fini");
}

static pthread_key_t key;

// Asks to be called again, and so runs after the heap's own clean-up.
static void on_thread_exit(void *block) {
    use_heap();
    free(block);
    static thread_local int calls;
    if (++calls < 3) {
        pthread_setspecific(key, malloc(100));
    } else {
        stage("key");
    }
}

int main() {
    CHECK(pthread_key_create(&key, on_thread_exit) == 0 && atexit([] { stage("atexit"); }) == 0);
    std::thread([] {
        thread_local Object local{"thread_local"};
        pthread_setspecific(key, malloc(100));
    }).join();
    stage("main");
}
