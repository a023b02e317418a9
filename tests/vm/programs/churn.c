// Usage: churn ROUNDS [alone|neighbour]
// Four threads each make the same long sequence of calls, which never repeats, with a system call after each round.
// For two of them that call is a nap, and the other two stay busy. With "alone" there is one busy thread. A neighbour is
// one that takes long naps, until it is killed. The section "path" holds all the code of the sequence, so that a test
// can pick it out.

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>

#define PATH __attribute__((noipa, section("path")))
#define THREADS 4
#define CALLS_IN_A_ROUND 400

static long rounds;

PATH void red(void) {}
PATH void green(void) {}
PATH void blue(void) {}

PATH static void work(long system_call, const struct timespec *nap)
{
    static void (*const colours[])(void) = {red, green, blue};
    unsigned state = 1;

    for (long round = 0; round < rounds; round++) {
        for (int call = 0; call < CALLS_IN_A_ROUND; call++) {
            state = state * 1103515245 + 12345;
            colours[(state >> 16) % 3]();
        }
        register long x8 asm("x8") = system_call, x0 asm("x0") = (long)nap, x1 asm("x1") = 0;
        asm volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1) : "memory");
    }
}

static void *start(void *number)
{
    work((long)number % 2 ? SYS_nanosleep : SYS_getppid, &(struct timespec){.tv_nsec = 50 * 1000});
    return NULL;
}

__attribute__((noipa)) void done(void) {}

int main(int count, char **arguments)
{
    pthread_t threads[THREADS];
    const char *kind = count > 2 ? arguments[2] : "";
    int workers = *kind ? 0 : THREADS;

    rounds = atol(arguments[1]);
    if (!strcmp(kind, "alone"))
        start(0);
    while (!strcmp(kind, "neighbour"))
        work(SYS_nanosleep, &(struct timespec){.tv_nsec = 20 * 1000 * 1000});
    for (long number = 0; number < workers; number++)
        pthread_create(&threads[number], NULL, start, (void *)number);
    for (int number = 0; number < workers; number++)
        pthread_join(threads[number], NULL);
    done();
}
