/* Builds a seccomp filter from the lists that the installed systemd prints. */

#include "check.h"
#include "confine.h"

#include <seccomp.h>
#include <stdbool.h>

static bool is_allowed[1024];

static void mark(const char *set, bool allows) {
    char command[128], line[256], name[256];
    snprintf(command, sizeof command, "LD_PRELOAD= systemd-analyze syscall-filter %s", set);
    FILE *list = popen(command, "r");
    CHECK(list && fgets(line, sizeof line, list));
    while (fgets(line, sizeof line, list)) {
        if (sscanf(line, "%255s", name) != 1) continue;
        if (name[0] == '@') mark(name, allows);
        /* Comments, and the calls of other architectures, have no number. */
        size_t call = seccomp_syscall_resolve_name(name);
        if (call < COUNT(is_allowed)) is_allowed[call] = allows;
    }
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
