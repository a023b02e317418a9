// Usage: crew move|stay|wait|exec|leave
// Four threads each call red, green and blue in an order of their own, and then sleep while the main one calls done.
// With "move", they change CPUs after each call, always from the same instruction. With "wait", the process then
// forks a child, prints the child's ID, and sleeps. With "exec", the last thread runs a program that crashes instead.
// With "leave", the threads exit before the call of done.

#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define THREADS 4
#define ROUNDS 60

static pthread_barrier_t barrier;
static int moves, executes, leaves, cpus;

__attribute__((noipa)) void red(void) {}
__attribute__((noipa)) void green(void) {}
__attribute__((noipa)) void blue(void) {}
__attribute__((noipa)) void done(void) {}

static void *work(void *argument)
{
    void (*const colours[])(void) = {red, green, blue};
    unsigned number = (unsigned long)argument, state = number;
    char name[] = {'h', 'a', 'n', 'd', '0' + number, 0};

    pthread_setname_np(pthread_self(), name);
    pthread_barrier_wait(&barrier);
    for (unsigned round = 0; round < ROUNDS; round++) {
        unsigned long mask = 1 << (round + number) % cpus;
        state = state * 1103515245 + 12345;
        colours[(state >> 16) % 3]();
        syscall(moves ? SYS_sched_setaffinity : SYS_sched_yield, 0, sizeof mask, &mask);
    }
    if (executes && number == THREADS - 1)
        execl("./features-static", "features", "crash", NULL);
    pthread_barrier_wait(&barrier);
    if (!leaves)
        pause();
    return NULL;
}

int main(int count, char **arguments)
{
    pthread_t threads[THREADS];

    if (count != 2)
        return 2;
    moves = !strcmp(arguments[1], "move");
    executes = !strcmp(arguments[1], "exec");
    leaves = !strcmp(arguments[1], "leave");
    cpus = access("/sys/devices/system/cpu/cpu3", F_OK) ? 2 : 4;
    pthread_barrier_init(&barrier, NULL, THREADS + 1);
    for (long number = 0; number < THREADS; number++)
        pthread_create(&threads[number], NULL, work, (void *)number);
    pthread_barrier_wait(&barrier);
    pthread_barrier_wait(&barrier);
    for (int number = 0; leaves && number < THREADS; number++)
        pthread_join(threads[number], NULL);
    if (!strcmp(arguments[1], "wait")) {
        pid_t child = fork();
        if (child)
            dprintf(1, "child %d.\n", child);
        done();
        pause();
    }
    done();
}
