/* The heap's messages and reports do the program no harm, and are not lost in silence. */

#include "case.h"

#include <glob.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/time.h>

#define LIMITED "NUMAHEAP_LIMIT=256M"
#define INTERVAL " NUMAHEAP_STATS_INTERVAL=10ms"

/* How often the words are in the file. It does not allocate. */
static int count_in(const char *file, const char *words) {
    int descriptor = open(file, O_RDONLY), count = 0;
    /* A static one would count against every case that locks its memory. */
    char *text = mmap(NULL, MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    ssize_t length = read(descriptor, text, MIB - 1);
    close(descriptor);
    text[length > 0 ? length : 0] = 0;
    for (const char *at = text; (at = strstr(at, words)); at++) count++;
    munmap(text, MIB);
    return count;
}

static size_t files_like(const char *pattern) {
    glob_t found = {0};
    glob(pattern, 0, NULL, &found);
    return found.gl_pathc;
}

static int new_file(const char *name) {
    return open(name, O_CREAT | O_RDWR | O_CLOEXEC, 0600);
}

/* Starts the case anew with `file` as that descriptor, as a shell's `>` does. True in the new
 * process, and false here once that has ended well. */
static bool started_with(const char *name, int descriptor, int file) {
    if (getenv("STARTED")) return true;
    needs_numaheap();
    IN_CHILD {
        CHECK(dup2(file, descriptor) == descriptor && !setenv("STARTED", "yes", 1));
        CHECK(!execl("/proc/self/exe", "case", name, NULL));
    }
    return false;
}

static bool is_pending(int signal) {
    sigset_t set;
    return !sigpending(&set) && sigismember(&set, signal);
}

CASE(a_refusal_raises_no_sigpipe, LIMITED, LIMITED " BLOCKED=0", LIMITED " BLOCKED=1") {
    int ends[2];
    CHECK(!pipe(ends) && !close(ends[0]));
    if (!started_with(__func__, 2, ends[1])) return;
    sigset_t set;
    signal(SIGPIPE, SIG_DFL), sigemptyset(&set), sigaddset(&set, SIGPIPE);
    const char *blocked = getenv("BLOCKED");
    bool has_its_own = blocked && atoi(blocked);
    if (blocked) sigprocmask(SIG_BLOCK, &set, NULL);
    if (has_its_own) raise(SIGPIPE);
    CHECK(!malloc(GIB) && is_pending(SIGPIPE) == has_its_own);
    CHECK(!sigprocmask(SIG_BLOCK, NULL, &set) && sigismember(&set, SIGPIPE) == !!blocked);
}

CASE(reports_raise_no_sigxfsz, LIMITED " NUMAHEAP_STATS=capped.jsonl NUMAHEAP_PROFILE=capped") {
    if (!started_with(__func__, 2, new_file("capped.log"))) return;
    CHECK(!setrlimit(RLIMIT_FSIZE, &(struct rlimit){0, 0}) && !malloc(GIB));
    exit(0);
}

CASE(data_under_number_two_stays_clean, LIMITED, LIMITED " NUMAHEAP_STATS=on",
     LIMITED " NUMAHEAP_STATS=/dev/stderr") {
    char name[32], byte;
    int ends[2];
    sprintf(name, "data-%d", getpid());
    CHECK(!socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends));
    int files[] = {new_file(name), ends[0]};
    for (size_t i = 0; i < COUNT(files); i++) {
        IN_CHILD {
            CHECK(dup2(files[i], 2) == 2);
            free(taken(1)), free(malloc(GIB));
            exit(0);
        }
    }
    CHECK(lseek(files[0], 0, SEEK_END) == 0 && read(ends[1], &byte, 1) == -1);
}

/* It ends as GNU's tools do. */
static void writes_between_lines(const char *name, int descriptor) {
    if (started_with(name, descriptor, new_file(name))) {
        for (int round = 1; round <= 3; round++) {
            free(taken(1)), write(descriptor, "the program's own\n", 18);
            int before = count_in(name, "\"interval\"");
            EVENTUALLY(count_in(name, "\"interval\"") > before);
        }
        close(descriptor), exit(0);
    }
    CHECK(count_in(name, "the program's own\n") == 3 && count_in(name, "\"exit\"") == 1);
    CHECK(count_in(name, "{\"time\"") == count_in(name, "\n") - 3);
}

CASE(lines_share_stdout, "NUMAHEAP_STATS=/dev/stdout" INTERVAL) {
    writes_between_lines(__func__, 1);
}

CASE(lines_share_stderr, "NUMAHEAP_STATS=/dev/stderr" INTERVAL) {
    writes_between_lines(__func__, 2);
}

static void *allocate_until_reported(void *unused) {
    char peak[64];
    sprintf(peak, "small/case.%d.peak.pb", getpid());
    taken(8 * MIB);
    EVENTUALLY((free(taken(40 * MIB)), !access(peak, F_OK) && count_in("small.jsonl", "\n") > 2));
    return unused;
}

CASE(reports_fit_a_small_stack, NO_HELPER " NUMAHEAP_PROFILE=small NUMAHEAP_STATS=small.jsonl" INTERVAL) {
    needs_numaheap();
    pthread_attr_t small;
    pthread_t thread;
    CHECK(!pthread_attr_init(&small) && !pthread_attr_setstacksize(&small, PTHREAD_STACK_MIN));
    CHECK(!pthread_create(&thread, &small, allocate_until_reported, NULL) && !pthread_join(thread, NULL));
}

static int (*write_profile)(const char *);

static void interrupt_soon(void) {
    setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 200}, NULL);
}

/* No profile can be had while this thread is changing the samples. */
static void exit_if_among_samples(int signal) {
    if (signal == SIGALRM && write_profile("/dev/null") != 0) {
        /* Meanwhile the helper comes to wait for them. */
        usleep(600000), exit(0);
    }
    interrupt_soon();
}

CASE(a_handler_exits_from_the_sampler, "NUMAHEAP_PROFILE=handler NUMAHEAP_STATS=handler.jsonl") {
    if (started_with(__func__, 2, new_file("handler.log"))) {
        CHECK((write_profile = dlsym(RTLD_DEFAULT, "numaheap_write_profile")));
        size_t (*reset_peak)(void) = dlsym(RTLD_DEFAULT, "numaheap_reset_peak");
        taken(8 * MIB);
        EVENTUALLY((free(taken(40 * MIB)), thread_count() == 2));
        signal(SIGALRM, exit_if_among_samples), interrupt_soon();
        for (;;) reset_peak();
    }
    CHECK(count_in("handler.log", "\n") == 0 && count_in("handler.jsonl", "\"exit\"") == 1);
}

CASE(profiles_replace_no_others, "NUMAHEAP_PROFILE=shared") {
    needs_numaheap();
    free(taken(1));
    CHECK(write(new_file("target"), "kept", 4) == 4);
    IN_CHILD {
        char name[64];
        sprintf(name, "shared/case.%d.peak.pb", getpid());
        CHECK(!link("target", name));
        sprintf(name, "shared/case.%d-2.exit.pb~", getpid());
        CHECK(!symlink("../target", name));
        exit(0);
    }
    struct stat status;
    CHECK(count_in("target", "kept") == 1 && !stat("target", &status) && status.st_nlink == 2);
    CHECK(files_like("shared/case.*-2.*.pb") == 2 && files_like("shared/*~") == 0);
}

CASE(a_new_user_is_told_of_lost_reports, "NUMAHEAP_PROFILE=roots NUMAHEAP_STATS=roots.jsonl" INTERVAL) {
    needs_root();
    if (started_with(__func__, 2, new_file("roots.log"))) {
        taken(8 * MIB);
        CHECK(!setuid(65534));
        taken(8 * MIB);
        EVENTUALLY(lseek(2, 0, SEEK_CUR) > 0);
        exit(0);
    }
    CHECK(count_in("roots.log", "_STATS: can't") == 1 && count_in("roots.log", "_PROFILE: can't") == 1);
}
