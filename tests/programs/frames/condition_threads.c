/* Two threads that take turns to call `visit`, between two calls of `edge`. */
#include <pthread.h>
#include <sched.h>

#define KEPT __attribute__((noipa))

volatile int turn, sink;

KEPT void edge(void) { sink = 0; }

KEPT void visit(long who, int count) { sink = who + count; }

static void *work(void *argument) {
    long who = (long)argument;
    for (int count = 0; count < 20; count++) {
        while (turn % 2 != who)
            sched_yield();
        visit(who, count);
        turn++;
    }
    return 0;
}

int main(void) {
    pthread_t other;
    edge();
    pthread_create(&other, 0, work, (void *)1);
    work(0);
    pthread_join(other, 0);
    edge();
    return 0;
}
