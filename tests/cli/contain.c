/* Starts a program with the calls for NUMA refused, as Docker's default seccomp profile has them:
 * contain [--cap-add=SYS_NICE] PROGRAM... */

#include <assert.h>
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define ON(call, verdict) BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_##call, 0, 1), BPF_STMT(BPF_RET, verdict)

int main(int count, char **arguments) {
    int is_nice = count > 1 && !strcmp(arguments[1], "--cap-add=SYS_NICE");
    assert(count > 1 + is_nice);
    unsigned refusal = SECCOMP_RET_ERRNO | EPERM, if_nice = is_nice ? SECCOMP_RET_ALLOW : refusal;
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        ON(move_pages, refusal),
        ON(migrate_pages, refusal),
        ON(get_mempolicy, if_nice),
        ON(set_mempolicy, if_nice),
        ON(set_mempolicy_home_node, if_nice),
        ON(mbind, if_nice),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
    assert(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter));
    execvp(arguments[1 + is_nice], arguments + 1 + is_nice);
    return 127;
}
