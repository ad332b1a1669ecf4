/* Forks while other threads allocate, also under locks that fork itself takes. */

#include "check.h"

#include <pthread.h>
#include <stdatomic.h>

static atomic_bool is_over;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static void *use_heap(void *unused) {
    for (size_t size = 8; size <= 8 * MIB; size *= 4) {
        char *block = malloc(size);
        CHECK(block);
        block[0] = block[size - 1] = 1;
        free(block);
    }
    return unused;
}

static void lock(void) {
    pthread_mutex_lock(&mutex);
    use_heap(NULL);
}

static void unlock(void) {
    use_heap(NULL);
    pthread_mutex_unlock(&mutex);
}

static void allocate_under_a_lock(void) {
    lock();
    unlock();
    usleep(100);
}

static void start_a_thread(void) {
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, use_heap, NULL) && !pthread_join(thread, NULL));
}

/* getline allocates under its stream's lock, for which fflush waits under that of the list. */
static void read_a_line(void) {
    static char text[300000];
    char *line = NULL;
    size_t room;
    FILE *stream = fmemopen(text, sizeof text, "r");
    CHECK(stream && getline(&line, &room, stream) == sizeof text && !fclose(stream));
    free(line);
}

static void flush(void) {
    fflush(NULL);
}

static void *repeat(void *work) {
    while (!is_over) ((void (*)(void))work)();
    return NULL;
}

int main(void) {
    /* Before the first allocation, and so before a heap that waited for one would register its own. */
    CHECK(!pthread_atfork(lock, unlock, unlock) && is_ours("malloc"));
    char *inherited = memset(malloc(40 * MIB), 7, MIB);

    void (*works[])(void) = {allocate_under_a_lock, start_a_thread, read_a_line, flush};
    pthread_t threads[COUNT(works)];
    for (size_t i = 0; i < COUNT(works); i++) CHECK(!pthread_create(&threads[i], NULL, repeat, works[i]));

    for (int round = 0; round < 60; round++) {
        pid_t child = fork();
        if (child == 0) {
            alarm(60);
            CHECK(is_all(inherited, 7, MIB));
            free(inherited);
            start_a_thread();
            read_a_line();
            pid_t grandchild = fork();
            use_heap(NULL);
            _exit(grandchild && !ends_well(grandchild));
        }
        CHECK(ends_well(child));
    }
    is_over = 1;
    for (size_t i = 0; i < COUNT(works); i++) CHECK(!pthread_join(threads[i], NULL));
}
