// Usage: hardship refuse ERRNO COMMAND...   Runs a command for which perf_event_open fails, as it does in a container.
//        hardship flood                     Changes CPUs many times while its debugger is stopped, then calls done.

#define _GNU_SOURCE
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

__attribute__((noipa)) void done(void) {}

static int refuse(unsigned error, char **command)
{
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_perf_event_open, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
    if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0)
        execvp(command[0], command);
    return 2;
}

static int flood(void)
{
    kill(getppid(), SIGSTOP);
    for (unsigned long round = 0; round < 1500; round++)
        syscall(SYS_sched_setaffinity, 0, sizeof round, &(unsigned long){1 << round % 2});
    kill(getppid(), SIGCONT);
    done();
    return 0;
}

int main(int count, char **arguments)
{
    return count > 3 && !strcmp(arguments[1], "refuse") ? refuse(atoi(arguments[2]), arguments + 3) : flood();
}
