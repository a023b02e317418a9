/* A worker that exits while the main thread waits in the way that the argument names, and then the reverse. */
#define _GNU_SOURCE
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

volatile int progress, is_waiting, released;

void leaving(void) {}

static void *first(void *unused) {
    while (!is_waiting) {}
    usleep(20000);
    leaving();
    return NULL;
}

static void *last(void *main_thread) {
    pthread_join((pthread_t)main_thread, NULL);
    progress = 2;
    return NULL;
}

int main(int argc, char **argv) {
    pthread_t worker;
    pthread_create(&worker, NULL, first, NULL);
    is_waiting = 1;
    if (strcmp(argv[1], "spin") == 0)
        while (!released) {}
    sigset_t all;
    sigfillset(&all);
    /* No signal can end this wait, so it must never fail. */
    while (strcmp(argv[1], "poll") == 0 && !released)
        if (ppoll(NULL, 0, &(struct timespec){.tv_nsec = 100000000}, &all) != 0)
            return 1;
    pthread_join(worker, NULL);
    progress = 1;

    pthread_create(&worker, NULL, last, (void *)pthread_self());
    leaving();
    pthread_exit(NULL);
}
