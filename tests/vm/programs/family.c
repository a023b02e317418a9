// Usage: family fork|vfork|spawn|storm|crowd|exec [PROGRAM]
// Makes a child, which calls `both` and then exits or runs PROGRAM. The parent waits for it, calls `both` too, and
// prints how the child ended. Each says whether it is traced and on how many CPUs it may run. "storm" forks until
// `calm` is set, "crowd" forks in three threads at once, and "exec" runs PROGRAM with no child.

#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define NOIPA __attribute__((noipa))

volatile int calm, shared;
static pthread_barrier_t barrier;

NOIPA int both(int value)
{
    return value;
}

NOIPA void describe(const char *who, int status)
{
    char text[512] = "";
    unsigned long cpus = 0;
    int file = open("/proc/self/status", O_RDONLY);
    if (read(file, text, sizeof text - 1) < 0 || sched_getaffinity(0, sizeof cpus, (cpu_set_t *)&cpus))
        _exit(99);
    dprintf(1, "%s: %s, cpus %lx, status %x.\n", who, strstr(text, "TracerPid:\t0") ? "free" : "traced", cpus, status);
}

NOIPA int reap(pid_t child)
{
    int status = -1;
    waitpid(child, &status, 0);
    return status;
}

static void *breed(void *failures)
{
    pthread_barrier_wait(&barrier);
    for (int round = 0; round < 4; round++) {
        pid_t child = round % 2 ? vfork() : fork();
        if (!child)
            _exit(both(3));
        __atomic_add_fetch((int *)failures, reap(child) != 3 << 8, __ATOMIC_RELAXED);
    }
    return NULL;
}

NOIPA int crowd(void)
{
    pthread_t threads[2];
    int failures = 0;
    pthread_barrier_init(&barrier, NULL, 3);
    for (int i = 0; i < 2; i++)
        pthread_create(&threads[i], NULL, breed, &failures);
    breed(&failures);
    for (int i = 0; i < 2; i++)
        pthread_join(threads[i], NULL);
    return both(failures);
}

NOIPA int storm(void)
{
    while (!calm) {
        pid_t child = fork();
        if (!child)
            _exit(0);
        reap(child);
    }
    return 0;
}

NOIPA pid_t by_fork(void)
{
    pid_t child = fork();
    if (!child) {
        describe("child", both(0));
        _exit(3);
    }
    return child;
}

NOIPA pid_t by_vfork(char **command)
{
    shared = 1;
    pid_t child = vfork();
    if (!child) {
        shared = both(2);
        if (*command)
            execv(*command, command);
        _exit(3);
    }
    return child;
}

int main(int count, char **arguments)
{
    const char *way = arguments[1];
    char **command = arguments + 2;
    pid_t child = -1;

    if (count < 2)
        return 2;
    if (!strcmp(way, "storm"))
        return storm();
    if (!strcmp(way, "crowd"))
        return crowd();
    if (!strcmp(way, "exec"))
        return execv(*command, command);
    if (!strcmp(way, "spawn"))
        posix_spawn(&child, *command, NULL, NULL, command, environ);
    else
        child = strcmp(way, "fork") ? by_vfork(command) : by_fork();
    describe("parent", both(reap(child)));
    return 0;
}
