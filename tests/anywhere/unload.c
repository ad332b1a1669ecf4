// Closes the library while its helper runs and a thread that used it is alive. Were the library
// unmapped, the helper, the thread's exit hook or the fork handlers would crash.

#include <assert.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static void (*work)(size_t mebibytes);
static pthread_barrier_t step;

static void *user(void *unused) {
    work(96);
    pthread_barrier_wait(&step);
    pthread_barrier_wait(&step);
    return unused;
}

int main(int count, char **arguments) {
    assert(count == 2);
    setenv("NUMAHEAP_DECAY", "100ms", 1);
    pthread_barrier_init(&step, NULL, 2);
    for (int round = 0; round < 3; round++) {
        void *library = dlopen(arguments[1], RTLD_NOW);
        assert(library && (work = (void (*)(size_t))dlsym(library, "work_alone")));
        pthread_t thread;
        assert(pthread_create(&thread, NULL, user, NULL) == 0);
        pthread_barrier_wait(&step);
        assert(dlclose(library) == 0);
        usleep(200 * 1000);
        pthread_barrier_wait(&step);
        assert(pthread_join(thread, NULL) == 0);

        int status;
        pid_t child = fork();
        if (child == 0) exit(0);
        assert(waitpid(child, &status, 0) == child && status == 0);
    }
}
