/* Each mode crashes in another way. The tests of `etmdb report` find lines by their comments. */
#include <assert.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "marks.h"

enum colour { RED, GREEN = 5, BLUE = -2 };
struct pair { long left, right; };
struct node { struct node *next; int value; };

struct node tail = {0, 2}, head = {&tail, 1};

NOINLINE void take(signed char small, unsigned long large, bool flag, enum colour colour, const char *text,
                   struct pair pair, int changed, double ratio, short on_stack)
{
    changed += 100;
    sink += small + large + flag + colour + text[0] + pair.left + changed + (ratio > 1) + on_stack;
}

NOINLINE void fill(volatile long *to, int count, long with)
{
    for (int i = 0; i < count; i++)
        to[i] = with; /* overruns */
}

NOINLINE void victim(long with)
{
    long words[2];
    fill(words, 8, with);
    sink += words[0];
}

/* Its return address lies above the array, where an overrun reaches it. */
NOINLINE void smashed(long with)
{
    victim(with);
    sink++;
}

NOINLINE void landing(void) { sink += *(volatile int *)(long)(sink & 0); }

NOINLINE void unlink_next(struct node *node, struct node *replacement)
{
    node->next = replacement; /* breaks the list */
}

static inline __attribute__((always_inline)) int value_of(struct node *node)
{
    return *(volatile int *)&node->value;
}

NOINLINE int second_value(struct node *node) { return value_of(node->next) + 1; }

NOINLINE void list(long offset)
{
    unlink_next(&head, (struct node *)offset);
    sink += second_value(&head);
}

NOINLINE void check(int n)
{
    assert(n < 0);
    sink++;
}

NOINLINE int pong(int n);
NOINLINE int ping(int n)
{
    volatile char room[2000];
    room[0] = n;
    return pong(n + 1) + room[0];
}
NOINLINE int pong(int n) { return n < 0 ? 0 : ping(n + 1) + sink; }

NOINLINE void on_signal(int number) { list(number), sink++; }

NOINLINE void *worker(void *argument) { return list((long)argument), argument; }

void *volatile spun;

NOINLINE void *late_worker(void *argument)
{
    while (!spun)
        continue;
    return worker(argument);
}

/* Runs for long enough to wrap a small buffer, on a path that the trace must spell out. */
NOINLINE void churn(void)
{
    for (int i = 0; i < 300000; i++)
        sink += rand() & 64 ? rand() : 1;
    list(0);
    sink++;
}

int main(int argc, char **argv)
{
    const char *mode = argv[1];
    long number = argc > 2 ? atol(argv[2]) : 0;
    take(-3, 1UL << 63, true, BLUE, "a \"text\"", (struct pair){1, 2}, 7, 0.25, -9);
    if (!strcmp(mode, "smash"))
        smashed(number);
    if (!strcmp(mode, "stray"))
        smashed((long)landing);
    if (!strcmp(mode, "list"))
        list(number);
    if (!strcmp(mode, "assert"))
        check(1);
    if (!strcmp(mode, "overflow")) {
        volatile char *shift = __builtin_alloca(number + 1);
        *shift = ping(0);
    }
    if (!strcmp(mode, "handler")) {
        signal(SIGUSR1, on_signal);
        raise(SIGUSR1);
    }
    if (!strcmp(mode, "thread")) {
        pthread_t thread;
        pthread_create(&thread, NULL, worker, NULL);
        pthread_join(thread, NULL);
    }
    if (!strcmp(mode, "bystander")) {
        pthread_t thread;
        pthread_create(&thread, NULL, late_worker, NULL);
        __asm__ volatile("1: str %0, [%0]; b 1b" : : "r"(&spun));
    }
    if (!strcmp(mode, "raise"))
        raise(SIGSEGV);
    if (!strcmp(mode, "churn"))
        churn();
    return 3;
}
