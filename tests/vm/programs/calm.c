// Usage: calm ROUNDS [bulk]
// Waits in each way that a stop can disturb, beside a thread that computes until all the waits are over. It prints
// "calm" if every call has done what it does with no debugger, and otherwise what went wrong.

#define _GNU_SOURCE
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/sem.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { WAIT_MS = 300, BULK = 256 << 10 };

static const struct timespec WAIT = {.tv_nsec = WAIT_MS * 1000000};
static int rounds, poller, semaphore, sockets[2], pipe_ends[2];
static atomic_int unfinished;

static void check(int is_right, const char *what)
{
    if (!is_right) {
        perror(what);
        _exit(1);
    }
}

static void on_signal(int signal)
{
    _exit(128 + signal);
}

static int wait_for_events(void)
{
    return epoll_wait(poller, &(struct epoll_event){0}, 1, WAIT_MS) == 0;
}

static int wait_for_signal(void)
{
    sigset_t none;

    sigemptyset(&none);
    return sigtimedwait(&none, NULL, &WAIT) == -1 && errno == EAGAIN;
}

static int wait_for_semaphore(void)
{
    return semtimedop(semaphore, &(struct sembuf){.sem_op = -1}, 1, &WAIT) == -1 && errno == EAGAIN;
}

static int wait_for_socket(void)
{
    return recv(sockets[0], &(char){0}, 1, 0) == -1 && errno == EAGAIN;
}

static int wait_in_poll(void)
{
    return poll(NULL, 0, WAIT_MS) == 0;
}

static int take_nap(void)
{
    return nanosleep(&WAIT, NULL) == 0;
}

static const struct wait {
    const char *name;
    int (*times_out)(void);
} WAITS[] = {
    {"epoll_wait", wait_for_events}, {"sigtimedwait", wait_for_signal}, {"semtimedop", wait_for_semaphore},
    {"recv", wait_for_socket},       {"poll", wait_in_poll},            {"nanosleep", take_nap},
};
enum { WAIT_COUNT = sizeof WAITS / sizeof *WAITS };

static long milliseconds(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

// A time-out that began again at each pause would never end, since the pauses go on until it has.
static void *keep_waiting(void *argument)
{
    const struct wait *wait = argument;

    for (int round = 0; round < rounds; round++) {
        long start = milliseconds();
        check(wait->times_out(), wait->name);
        // A socket's time-out is counted in the kernel's ticks.
        check(milliseconds() - start >= WAIT_MS - 10, wait->name);
    }
    unfinished--;
    return NULL;
}

// A write that is larger than the pipe comes back short if anything interrupts it. None is made while a file `hold` exists.
static void *write_in_bulk(void *unused)
{
    static char bulk[BULK];

    while (!access("hold", F_OK))
        usleep(10000);
    for (int round = 0; round < rounds; round++)
        check(write(pipe_ends[1], bulk, BULK) == BULK, "write");
    close(pipe_ends[1]);
    return unused;
}

static void *read_slowly(void *unused)
{
    static char part[BULK / 8];

    for (ssize_t size; (size = read(pipe_ends[0], part, sizeof part)); usleep(WAIT_MS * 100))
        check(size > 0, "read");
    unfinished--;
    return unused;
}

int main(int count, char **arguments)
{
    pthread_t thread;

    rounds = atoi(arguments[1]);
    for (int number = 1; number < SIGRTMIN; number++)
        signal(number, on_signal);
    poller = epoll_create1(0);
    semaphore = semget(IPC_PRIVATE, 1, 0600);
    check(!socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) && !pipe(pipe_ends), "setup");
    setsockopt(sockets[0], SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){.tv_usec = WAIT_MS * 1000}, sizeof(struct timeval));

    unfinished = WAIT_COUNT;
    for (int n = 0; n < WAIT_COUNT; n++)
        pthread_create(&thread, NULL, keep_waiting, (void *)&WAITS[n]);
    // An attach and a detach are real stops, which cut a write short as those of any debugger do.
    if (count > 2) {
        unfinished++;
        pthread_create(&thread, NULL, write_in_bulk, NULL);
        pthread_create(&thread, NULL, read_slowly, NULL);
    }
    puts("started");
    fflush(stdout);
    for (volatile unsigned long work = 0; unfinished; work += work % 3 ? 1 : 2)
        ;
    check(waitpid(-1, NULL, WNOHANG | __WALL) == -1 && errno == ECHILD, "waitpid");
    semctl(semaphore, 0, IPC_RMID);
    puts("calm");
    return 0;
}
