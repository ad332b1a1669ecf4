/* A process for `doctor --pid` to look at: patient [leave | private]
 *
 * It fills 80 MiB of small pages and 16 MiB that may be huge, and starts a thread that is bound to a
 * CPU. It then prints a line, and ends with its standard input. With `leave` the main thread ends
 * first; with `private` only the privileged may look. */

#define _GNU_SOURCE
#include <assert.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>

static pthread_t main_thread;
static int leaves;

static void fill(size_t mebibytes, int advice) {
    char *memory = aligned_alloc(2 << 20, mebibytes << 20);
    assert(memory);
    madvise(memory, mebibytes << 20, advice);
    memset(memory, 1, mebibytes << 20);
}

static void *work(void *unused) {
    cpu_set_t here;
    CPU_ZERO(&here);
    CPU_SET(sched_getcpu(), &here);
    assert(!sched_setaffinity(0, sizeof here, &here));
    if (leaves) {
        /* A join returns a moment before the kernel shows the thread as ended. */
        assert(!pthread_join(main_thread, NULL));
        for (char state = 0; state != 'Z'; sched_yield()) {
            char stat[1024] = {0};
            FILE *file = fopen("/proc/self/stat", "r");
            assert(file && fread(stat, 1, sizeof stat - 1, file) && !fclose(file));
            state = strrchr(stat, ')')[2];
        }
    }
    puts("ready");
    fflush(stdout);
    while (getchar() != EOF) {}
    exit(0);
    return unused;
}

int main(int count, char **arguments) {
    const char *mode = count > 1 ? arguments[1] : "";
    leaves = !strcmp(mode, "leave");
    main_thread = pthread_self();
    prctl(PR_SET_NAME, "a) \"\n\033[2J\xff (");
    prctl(PR_SET_DUMPABLE, strcmp(mode, "private") != 0);
    fill(80, MADV_NOHUGEPAGE);
    fill(16, MADV_HUGEPAGE);
    pthread_t worker;
    assert(!pthread_create(&worker, NULL, work, NULL));
    if (leaves) pthread_exit(NULL);
    pthread_join(worker, NULL);
}
