/* Two threads that run until `is_done` is set. A debugger attaches to them. It exits with 0 if it came to no harm. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

__thread int own = 7;
volatile int is_done;
volatile short watched[2];
atomic_int calls;

double halve(double value)
{
    calls++;
    return value / 2;
}

void tick(int round)
{
    own = 42;
    watched[1] = round;
    usleep(1000);
}

static void *spin(void *unused)
{
    int count = 0;
    for (; !is_done; count++)
        halve(3);
    return (void *)count;
}

int main(void)
{
    pthread_t thread;
    void *count;
    int round = 0;
    pthread_create(&thread, 0, spin, 0);
    dprintf(1, "ready\n");
    while (!is_done) {
        halve(5);
        tick(++round);
    }
    pthread_join(thread, &count);
    return calls != round + (int)count;
}
