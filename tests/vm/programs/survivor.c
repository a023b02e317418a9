// Usage: survivor [anyone]
// Three threads call hit() and store to `stores` without a pause, while the main one starts short-lived threads and
// children that do the same. SIGUSR1 ends it, with 10 if no child has died. With an argument, Yama lets anyone attach.

#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

volatile int stores;
static volatile sig_atomic_t released;

__attribute__((noipa)) void hit(void)
{
    stores++;
}

static void *spin(void *forever)
{
    do
        hit();
    while (forever);
    return NULL;
}

static void release(int signal)
{
    released = signal;
}

int main(int count, char **arguments)
{
    pthread_t thread;
    sigset_t blocked;
    int status = 0;

    if (count > 1)
        prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    signal(SIGUSR1, release);
    // A debugger would stop for it.
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGCHLD);
    sigprocmask(SIG_BLOCK, &blocked, NULL);
    for (int number = 0; number < 3; number++)
        pthread_create(&thread, NULL, spin, arguments);
    dprintf(1, "ready\n");
    while (!released && status == 0) {
        pthread_create(&thread, NULL, spin, NULL);
        pthread_join(thread, NULL);
        if (fork() == 0)
            _exit(spin(NULL) != NULL);
        wait(&status);
        usleep(20000);
    }
    return status == 0 ? 10 : 1;
}
