/* A program with no thread of its own changes its credentials, namespaces and CPUs. */

#include "case.h"

#include <dirent.h>
#include <grp.h>
#include <linux/capability.h>
#include <sys/fsuid.h>
#include <sys/prctl.h>

enum { NOBODY = 65534 };

/* Whether every thread has the caller's line of that name in its status. */
static bool threads_agree_on(const char *key) {
    char tasks[4096], path[300], ours[256], theirs[256];
    int folder = open("/proc/self/task", O_RDONLY);
    ssize_t size = getdents64(folder, tasks, sizeof tasks);
    CHECK(size > 0 && !close(folder) && *read_line("/proc/thread-self/status", key, ours));
    for (struct dirent64 *task = (void *)tasks; (char *)task < tasks + size; task = (void *)task + task->d_reclen) {
        snprintf(path, sizeof path, "/proc/self/task/%s/status", task->d_name);
        if (task->d_name[0] != '.' && *read_line(path, key, theirs) && strcmp(ours, theirs)) return false;
    }
    return true;
}

static int keep_capabilities(uint32_t set) {
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct data[2] = {{.effective = set, .permitted = set}};
    return syscall(SYS_capset, &header, data);
}

/* The call succeeds beside a helper, and then no thread keeps the old line of status. */
#define CHANGES(key, call)                                              \
    IN_CHILD {                                                          \
        char before[256], after[256];                                   \
        read_line("/proc/self/status", key, before);                    \
        employ_helper();                                                \
        CHECK(call);                                                    \
        CHECK(strcmp(before, read_line("/proc/self/status", key, after))); \
        EVENTUALLY(threads_agree_on(key) && #call);                     \
    }

/* The C library repeats these on every thread, and aborts if one fails where another succeeded. So
 * each comes after the steps by which a daemon keeps some capabilities, on its own thread alone. */
#define DAEMON_CHANGES(key, call)                                                   \
    CHANGES(key, !prctl(PR_SET_KEEPCAPS, 1) && !setresuid(1, 1, 1) &&              \
                     !keep_capabilities(1 << CAP_SETUID | 1 << CAP_SETGID) && !(call))

CASE(daemon_changes_user, SLOW_DECAY) {
    needs_root();
    DAEMON_CHANGES("Uid:", setuid(NOBODY))
    DAEMON_CHANGES("Uid:", seteuid(NOBODY))
    DAEMON_CHANGES("Uid:", setreuid(NOBODY, NOBODY))
    DAEMON_CHANGES("Uid:", setresuid(NOBODY, NOBODY, NOBODY))
}

CASE(daemon_changes_groups, SLOW_DECAY) {
    needs_root();
    DAEMON_CHANGES("Gid:", setgid(NOBODY))
    DAEMON_CHANGES("Gid:", setegid(NOBODY))
    DAEMON_CHANGES("Gid:", setregid(NOBODY, NOBODY))
    DAEMON_CHANGES("Gid:", setresgid(NOBODY, NOBODY, NOBODY))
    DAEMON_CHANGES("Groups:", setgroups(1, &(gid_t){NOBODY}))
    DAEMON_CHANGES("Groups:", initgroups("nobody", NOBODY))
}

/* These change the calling thread alone. */
CASE(thread_drops_privileges, SLOW_DECAY) {
    needs_root();
    CHANGES("Uid:", setfsuid(NOBODY) == 0)
    CHANGES("Gid:", setfsgid(NOBODY) == 0)
    CHANGES("CapEff:", !keep_capabilities(0))
    CHANGES("CapBnd:", !prctl(PR_CAPBSET_DROP, CAP_CHOWN))
    CHANGES("Uid:", !syscall(SYS_setresuid, NOBODY, NOBODY, NOBODY))
}

CASE(thread_forgoes_new_privileges, SLOW_DECAY) {
    if (prctl(PR_GET_NO_NEW_PRIVS, 0, 0, 0, 0)) skip("it has done so already");
    CHANGES("NoNewPrivs:", !prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
}

CASE(cpus_are_narrowed, SLOW_DECAY) {
    cpu_set_t cpus;
    CHECK(!sched_getaffinity(0, sizeof cpus, &cpus));
    if (CPU_COUNT(&cpus) == 1) skip("it needs two CPUs");
    CPU_ZERO(&cpus);
    CPU_SET(sched_getcpu(), &cpus);
    CHANGES("Cpus_allowed_list:", !sched_setaffinity(0, sizeof cpus, &cpus))
    CHANGES("Cpus_allowed_list:", !pthread_setaffinity_np(pthread_self(), sizeof cpus, &cpus))
}

CASE(memory_returns_after_setuid, QUICK_DECAY) {
    needs_root();
    void **blocks = fill_many(96, MIB);
    free_many(blocks, 48);
    CHECK(!setuid(NOBODY));
    EVENTUALLY(resident_mib() < 60);
    free_many(blocks + 48, 48);
    EVENTUALLY(resident_mib() < 8);
}

static void needs_namespaces(int kinds) {
    pid_t child = fork();
    if (child == 0) _exit(unshare(kinds) != 0);
    if (!ends_well(child)) skip("namespaces are refused here");
}

/* The kernel refuses each of these to a process with a second thread, even one that is ending. */
CASE(unshare_succeeds, SLOW_DECAY) {
    needs_namespaces(CLONE_NEWUSER);
    IN_CHILD {
        for (int round = 0; round < 20; round++) {
            void **blocks = fill_many(5, 8 * MIB);
            free_many(blocks, 5);
            CHECK(!unshare(CLONE_THREAD | CLONE_SIGHAND | CLONE_VM));
        }
    }
    employ_helper();
    IN_CHILD CHECK(!unshare(CLONE_NEWUSER | CLONE_NEWNS));
    CHECK(!unshare(CLONE_NEWUSER));
}

CASE(unshare_with_a_reserve, "NUMAHEAP_RESERVE=64M") {
    needs_namespaces(CLONE_NEWUSER);
    filled(100);
    CHECK(!unshare(CLONE_NEWUSER));
}

CASE(memory_returns_after_unshare, QUICK_DECAY) {
    needs_namespaces(CLONE_NEWUSER);
    free_many(fill_many(96, MIB), 96);
    CHECK(!unshare(CLONE_NEWUSER));
    EVENTUALLY(resident_mib() < 8);
}

/* No thread can be started after this, and the first child must be the namespace's first process. */
CASE(heap_works_after_a_pid_namespace, QUICK_DECAY) {
    needs_namespaces(CLONE_NEWUSER | CLONE_NEWPID);
    free_many(fill_many(48, MIB), 24);
    CHECK(!unshare(CLONE_NEWUSER | CLONE_NEWPID));
    free_many(fill_many(64, MIB), 64);
    IN_CHILD {
        CHECK(getpid() == 1);
        free_many(fill_many(64, MIB), 64);
    }
}

CASE(setns_succeeds, SLOW_DECAY) {
    needs_namespaces(CLONE_NEWUSER | CLONE_NEWNS);
    pid_t owner = fork();
    if (owner == 0) unshare(CLONE_NEWUSER | CLONE_NEWNS), prctl(PR_SET_PDEATHSIG, SIGKILL), raise(SIGSTOP), _exit(0);
    CHECK(waitpid(owner, NULL, WUNTRACED) == owner);
    const char *kinds[] = {"user", "mnt"};
    for (size_t i = 0; i < COUNT(kinds); i++) {
        char path[64];
        snprintf(path, sizeof path, "/proc/%d/ns/%s", owner, kinds[i]);
        int namespace = open(path, O_RDONLY);
        employ_helper();
        CHECK(!setns(namespace, 0));
    }
    kill(owner, SIGKILL);
}
