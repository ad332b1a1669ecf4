/* The dynamic loader allocates from the heap: loader PLUGIN OPERATORS */

#include "check.h"

#include <pthread.h>

static void *open_use_and_close(void *path) {
    for (int round = 0; round < 25; round++) {
        void *plugin = dlopen(path, RTLD_NOW);
        pthread_t thread;
        CHECK(plugin && !pthread_create(&thread, NULL, dlsym(plugin, "use_scratch"), NULL));
        CHECK(!pthread_join(thread, NULL) && !dlclose(plugin));
        CHECK(!dlopen("no-such-library.so", RTLD_NOW) && strstr(dlerror(), "no-such-library.so"));
    }
    return NULL;
}

int main(int count, char **arguments) {
    CHECK(count == 3 && is_ours("malloc"));
    pthread_t threads[4];
    for (size_t i = 0; i < COUNT(threads); i++) {
        CHECK(!pthread_create(&threads[i], NULL, open_use_and_close, arguments[1]));
    }
    for (size_t i = 0; i < COUNT(threads); i++) CHECK(!pthread_join(threads[i], NULL));

    /* As behind a Python module, the C++ library comes late and is not in the global scope. */
    void *operators = dlopen(arguments[2], RTLD_NOW | RTLD_LOCAL);
    CHECK(operators && !dlsym(RTLD_DEFAULT, "_ZSt15get_new_handlerv"));
    ((void (*)(void))dlsym(operators, "test_operators"))();
}
