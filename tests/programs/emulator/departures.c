/* A worker that exits while the main thread waits in the way that the argument names, and then the reverse. */
#define _GNU_SOURCE
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

volatile int progress, is_waiting, released;
static pthread_t main_thread;

void leaving(void) {}

void on_signal(int number) {}

static void *first(void *way) {
    while (!is_waiting) {}
    usleep(20000);
    leaving();
    if (strcmp(way, "signal") == 0)
        pthread_kill(main_thread, SIGUSR1);
    return NULL;
}

static void *last(void *unused) {
    pthread_join(main_thread, NULL);
    progress = 2;
    return NULL;
}

int main(int argc, char **argv) {
    pthread_t worker;
    main_thread = pthread_self();
    signal(SIGUSR1, on_signal);
    pthread_create(&worker, NULL, first, argv[1]);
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

    pthread_create(&worker, NULL, last, NULL);
    leaving();
    pthread_exit(NULL);
}
