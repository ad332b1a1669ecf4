/* No call waits for long behind other threads, or for ever behind its own. */

#include "case.h"

enum { CROWD = 128, MOST_TURNS = 48 * CROWD };

static _Atomic(void *) mailboxes[4096];
static atomic_bool is_over;
static atomic_long turns;

/* Passes blocks to other threads, and counts each time that it gets work done on a CPU after another did. */
static void *crowd_member(void *number) {
    static _Atomic(void *) latest[CPU_SETSIZE];
    while (!is_over) {
        free(atomic_exchange(&mailboxes[random_below(COUNT(mailboxes))], taken(16 << random_below(14))));
        int cpu = sched_getcpu();
        if (latest[cpu] == number) continue;
        latest[cpu] = number;
        turns++;
    }
    return NULL;
}

/* Each wait lets the whole crowd run. A few are fair, but not one behind each thread. */
CASE(busy_crowd, DEFAULTS) {
    needs_numaheap();
    cpu_set_t cpus;
    CHECK(!sched_getaffinity(0, sizeof cpus, &cpus));
    for (int cpu = 0; CPU_COUNT(&cpus) > 2; cpu++) CPU_CLR(cpu, &cpus);
    CHECK(!sched_setaffinity(0, sizeof cpus, &cpus));
    pthread_t thread;
    for (size_t i = 1; i <= CROWD; i++) CHECK(!pthread_create(&thread, NULL, crowd_member, (void *)i));
    long worst = 0;
    for (int call = 0; call < 6; call++) {
        for (long start = turns; turns < start + CROWD;) usleep(10000);
        long before = turns;
        if (call % 3 == 0 && fork() == 0) _exit(0);
        if (call % 3 == 1) free(taken(40 * MIB));
        if (call % 3 == 2) malloc_trim(0);
        if (turns - before > worst) worst = turns - before;
        if (worst > MOST_TURNS) break;
    }
    is_over = true;
    at_most("turns of other threads during one call", worst, MOST_TURNS);
}

static volatile sig_atomic_t forks;

static void fork_in_handler(int number) {
    (void)number;
    int saved = errno;
    pid_t child = fork();
    if (child == 0) _exit(0);
    CHECK(ends_well(child));
    forks++;
    errno = saved;
}

/* A crash reporter does so, wherever the signal finds the program's only thread. */
CASE(signal_handler_forks, DEFAULTS, NO_HELPER) {
    pid_t program = fork();
    if (program == 0) {
        static void *blocks[128];
        signal(SIGALRM, fork_in_handler);
        for (int armed = -1; forks < 200;) {
            if (armed != forks) armed = forks, ualarm(100 + random_below(500), 0);
            void **block = &blocks[random_below(COUNT(blocks))];
            free(*block);
            *block = taken(1 + random_below(random_below(2) ? 2 * MIB : 32 * KIB));
        }
        _exit(0);
    }
    int status;
    for (int waits = 0; !waitpid(program, &status, WNOHANG); waits++, usleep(20000))
        if (waits == 1000) kill(program, SIGKILL);
    CHECK(status == 0);
}
