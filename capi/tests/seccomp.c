/* Builds a seccomp filter from the lists that the installed systemd prints. */

#include "check.h"
#include "confine.h"

#include <seccomp.h>
#include <stdbool.h>

static bool is_allowed[1024];

static void mark(const char *name, bool allows) {
    if (name[0] != '@') {
        /* Comments, and the calls of other architectures, have no number. */
        size_t call = seccomp_syscall_resolve_name(name);
        if (call < COUNT(is_allowed)) is_allowed[call] = allows;
        return;
    }
    char line[256], member[256];
    snprintf(line, sizeof line, "LD_PRELOAD= systemd-analyze syscall-filter %s", name);
    FILE *list = popen(line, "r");
    CHECK(list && fgets(line, sizeof line, list));
    while (fgets(line, sizeof line, list))
        if (sscanf(line, "%255s", member) == 1) mark(member, allows);
    CHECK(pclose(list) == 0);
}

void confine(const char *sets) {
    char *rest = strdupa(sets);
    for (char *set; (set = strsep(&rest, ","));) mark(set + (*set == '~'), *set != '~');
    scmp_filter_ctx filter = seccomp_init(SCMP_ACT_KILL_PROCESS);
    for (size_t call = 0; call < COUNT(is_allowed); call++)
        if (is_allowed[call]) CHECK(!seccomp_rule_add(filter, SCMP_ACT_ALLOW, call, 0));
    CHECK(!seccomp_load(filter));
}
