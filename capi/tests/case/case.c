/* Runs the case that its argument names. With none, prints a line for each run of each case. */

#include "case.h"

extern const struct test_case __start_cases[], __stop_cases[];

static const char *running;

int main(int count, char **arguments) {
    for (const struct test_case *it = __start_cases; it < __stop_cases; it++) {
        for (const char *const *run = it->runs; count == 1 && *run; run++)
            printf("%.*s %s%s%s\n", (int)strlen(it->file) - 2, it->file, it->name, **run ? " " : "", *run);
        if (count > 1 && strcmp(arguments[1], it->name) == 0) running = it->name, it->body();
    }
    return count > 1 && !running;
}

bool judge(pid_t child) {
    int status;
    CHECK(waitpid(child, &status, 0) == child);
    if (WIFSIGNALED(status)) dprintf(2, "a child died of SIG%s\n", sigabbrev_np(WTERMSIG(status)));
    if (status) _exit(WIFEXITED(status) ? WEXITSTATUS(status) : 1);
    return true;
}

void skip(const char *why) {
    dprintf(1, "%s\n", why);
    _exit(77);
}

void needs_root(void) {
    if (geteuid()) skip("it needs root");
}

void needs_numaheap(void) {
    if (!is_ours("malloc")) skip("glibc does not promise it");
}

void needs_huge_pages(void) {
    char line[256];
    const char *path = "/sys/kernel/mm/transparent_hugepage/enabled";
    needs_numaheap();
    if (access(path, R_OK) || strstr(read_line(path, "", line), "[never]")) skip("no transparent huge pages");
}

void at_most(const char *what, double figure, double bound) {
    dprintf(1, "%.2f %s, at most %.2f\n", figure, what, bound);
    if (!(figure <= bound)) _exit(1);
}

void at_least(const char *what, double figure, double bound) {
    dprintf(1, "%.2f %s, at least %.2f\n", figure, what, bound);
    if (!(figure >= bound)) _exit(1);
}

void near_glibc(const char *what, double figure, double factor, double extra) {
    if (!is_ours("malloc")) dprintf(1, "glibc %.2f %s\n", figure, what), _exit(0);
    char command[128], text[1024] = "";
    snprintf(command, sizeof command, "/proc/%d/exe %s", getpid(), running);
    unsetenv("LD_PRELOAD");
    FILE *output = popen(command, "r");
    CHECK(output && fread(text, 1, sizeof text - 1, output) && pclose(output) == 0 && strstr(text, "glibc "));
    double glibc = atof(strstr(text, "glibc ") + 6);
    dprintf(1, "glibc %.2f\n", glibc);
    at_most(what, figure, factor * glibc + extra);
    _exit(0);
}

const char *read_line(const char *path, const char *key, char line[static 256]) {
    char text[8192] = "";
    int file = open(path, O_RDONLY);
    /* A thread's files go with it. */
    if (file >= 0) read(file, text, sizeof text - 1), close(file);
    const char *found = strstr(text, key);
    *line = 0;
    if (found) sscanf(found + strlen(key), "%255[^\n]", line);
    return line;
}

long read_number(const char *path, const char *key) {
    char line[256];
    CHECK(*read_line(path, key, line));
    return atol(line);
}

double resident_mib(void) {
    return read_number("/proc/self/status", "RssAnon:") / 1024.0;
}

double peak_mib(void) {
    return read_number("/proc/self/status", "VmHWM:") / 1024.0;
}

double huge_share(void) {
    return read_number("/proc/self/smaps_rollup", "AnonHugePages:") / 1024.0 / resident_mib();
}

long thread_count(void) {
    return read_number("/proc/self/status", "Threads:");
}

long fault_count(void) {
    struct rusage usage;
    CHECK(!getrusage(RUSAGE_SELF, &usage));
    return usage.ru_minflt;
}

size_t random_below(size_t bound) {
    static atomic_ulong threads;
    static __thread uint64_t state;
    if (!state) state = ++threads * 0x9e3779b97f4a7c15;
    state ^= state << 13, state ^= state >> 7, state ^= state << 17;
    return (state >> 11) % bound;
}

void *taken(size_t size) {
    void *block = malloc(size);
    CHECK(block);
    return block;
}

void *filled(size_t size) {
    return memset(taken(size), 1, size);
}

void **fill_many(size_t count, size_t size) {
    void **blocks = taken(count * sizeof *blocks);
    for (size_t i = 0; i < count; i++) blocks[i] = filled(size);
    return blocks;
}

void free_many(void **blocks, size_t count) {
    for (size_t i = 0; i < count; i++) free(blocks[i]);
}

void on_threads(size_t count, void *(*work)(void *)) {
    pthread_t threads[count];
    for (size_t i = 0; i < count; i++) CHECK(!pthread_create(&threads[i], NULL, work, (void *)i));
    for (size_t i = 0; i < count; i++) CHECK(!pthread_join(threads[i], NULL));
}

void employ_helper(void) {
    free_many(fill_many(48, MIB), 24);
    if (is_ours("malloc")) EVENTUALLY(thread_count() > 1);
}
