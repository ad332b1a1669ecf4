/* A thread that does the same over and over reads no file, starts no thread and waits for no other. */

#include "case.h"

#include <sys/prctl.h>
#include <sys/ptrace.h>

enum { COLLAPSE = 25 };

static bool is_a_stall(const struct __ptrace_syscall_info *call) {
    long number = call->entry.nr;
    return number == SYS_openat || number == SYS_clone || number == SYS_membarrier ||
           (number == SYS_madvise && call->entry.args[2] == COLLAPSE);
}

/* How many such calls so many rounds make on their own thread, in a child that has done as many before. */
static long stalls(void (*round)(void), int rounds) {
    needs_numaheap();
    if (prctl(PR_GET_SECCOMP)) skip("under a filter, only the page map can be asked what was written");
    pid_t child = fork();
    if (child == 0) {
        for (int turn = 0; turn < rounds; turn++) round();
        if (ptrace(PTRACE_TRACEME, 0, 0, 0)) _exit(77);
        raise(SIGSTOP);
        for (int turn = 0; turn < rounds; turn++) round();
        _exit(0);
    }
    long count = 0;
    int status;
    while (waitpid(child, &status, 0) == child && WIFSTOPPED(status)) {
        struct __ptrace_syscall_info call;
        CHECK(!ptrace(PTRACE_SETOPTIONS, child, 0, PTRACE_O_TRACESYSGOOD));
        if (ptrace(PTRACE_GET_SYSCALL_INFO, child, sizeof call, &call) < 0) kill(child, SIGKILL), skip("no tracing of calls");
        count += call.op == PTRACE_SYSCALL_INFO_ENTRY && is_a_stall(&call);
        ptrace(PTRACE_SYSCALL, child, 0, 0);
    }
    if (WEXITSTATUS(status) == 77) skip("ptrace is refused here");
    CHECK(status == 0);
    return count;
}

static void use_one_byte(volatile char *block) {
    CHECK(block);
    *block = 1;
    free((char *)block);
}

static void barely_write(void) {
    use_one_byte(malloc(64 * MIB));
    use_one_byte(calloc(64 * MIB, 1));
    use_one_byte(calloc(MIB, 1));
}

/* A worker that is kept off its CPU for long may have to start the helper anew, which is four such calls. */
CASE(steady_barely_written_blocks, DEFAULTS) {
    at_most("stalls in 1,000 rounds", stalls(barely_write, 1000), 8);
}

/* The block is in use whenever the helper looks, so that it finds nothing to give back. */
static void hold_for_a_while(void) {
    static void *block;
    free(block);
    block = filled(40 * MIB);
    usleep(10000);
}

CASE(steady_use_keeps_the_helper, QUICK_DECAY) {
    at_most("stalls in 200 rounds", stalls(hold_for_a_while, 200), 8);
}
