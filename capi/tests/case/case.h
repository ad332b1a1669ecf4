/* A case is a small program that knows nothing of numaheap, and that the kernel's figures judge.
 * None is timed: a deadline only ends the wait for something that should long have happened. */

#ifndef CASE_H
#define CASE_H

#include "check.h"

#include <fcntl.h>
#include <malloc.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#define PAGE ((size_t)getpagesize())

struct test_case {
    const char *file, *name;
    void (*body)(void);
    const char *const *runs;
};

/* Defines a case, which runs once with each string of variables. Two of those are for the script:
 * FILTER names the sets of a seccomp filter, and LINKED one more library. */
#define CASE(name, ...)                                                                \
    static void name(void);                                                            \
    static const char *const name##_runs[] = {__VA_ARGS__, NULL};                      \
    __attribute__((used, section("cases"), aligned(8))) static const struct test_case \
        name##_case = {__FILE_NAME__, #name, name, name##_runs};                       \
    static void name(void)

#define DEFAULTS ""
#define NO_HELPER "NUMAHEAP_HELPER=off"
#define QUICK_DECAY "NUMAHEAP_DECAY=200ms"
/* Free memory then waits for longer than any case lasts, and the helper with it. */
#define SLOW_DECAY "NUMAHEAP_DECAY=5min"
#define SERVICE "FILTER=@system-service"
#define HARDENED SERVICE ",~@resources,~@privileged"

/* Sleeps until the condition holds, which it must within 5 s. */
#define EVENTUALLY(condition)                                                   \
    do {                                                                        \
        for (int waits = 0; waits < 250 && !(condition); waits++) usleep(20000); \
        CHECK(condition);                                                       \
    } while (0)

/* Runs the statement that follows in a child, and checks that the child ends well. */
#define IN_CHILD for (pid_t child_ = fork(); child_ == 0 || !judge(child_); _exit(0))
bool judge(pid_t child);

_Noreturn void skip(const char *why);
void needs_root(void);
void needs_numaheap(void);
void needs_huge_pages(void);

/* Prints a figure, and checks it against a bound. */
void at_most(const char *what, double figure, double bound);
void at_least(const char *what, double figure, double bound);
/* The bound is `factor` times what the same case gives on glibc, plus `extra`. Ends the case. */
_Noreturn void near_glibc(const char *what, double figure, double factor, double extra);

/* The kernel's account. None of these allocates. */
const char *read_line(const char *path, const char *key, char line[static 256]);
long read_number(const char *path, const char *key);
double resident_mib(void);
double peak_mib(void);
double huge_share(void);
long thread_count(void);
long fault_count(void);

/* What programs do. */
size_t random_below(size_t bound);
void *taken(size_t size);
void *filled(size_t size);
void **fill_many(size_t count, size_t size);
void free_many(void **blocks, size_t count);
void on_threads(size_t count, void *(*work)(void *number));
/* Grows the heap and frees half of it, so that numaheap has a helper with work to do. */
void employ_helper(void);

#endif
