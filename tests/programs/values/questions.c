/* Writes, allocations, system calls and signals to ask about. It ends in `abort`. */
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

int counter, signals, ends[2];
char letters[4], *stale, *fresh, *grown;

void checkpoint(void) {}

void handler(int number, siginfo_t *info, void *context) {
    signals++;
}

void *worker(void *unused) {
    counter = 20;
    stale = malloc(24);
    return unused;
}

int main(void) {
    sigaction(SIGUSR1, &(struct sigaction){.sa_sigaction = handler, .sa_flags = SA_SIGINFO}, NULL);
    counter = 10;
    pthread_t thread;
    pthread_create(&thread, NULL, worker, NULL);
    pthread_join(thread, NULL);
    counter = 30;

    free(stale);
    fresh = malloc(24);
    grown = realloc(calloc(3, 100), 200);

    checkpoint();
    pipe(ends);
    write(ends[1], "abc", 3);
    read(ends[0], letters, 4);
    open("/no/such/file", O_RDONLY);
    sigqueue(getpid(), SIGUSR1, (union sigval){.sival_int = 77});
    syscall(SYS_getppid);
    checkpoint();
    abort();
}
