/* Two threads are in one function at once, and return from it to the same address. Neither ends before `done`. */

#include <pthread.h>

static pthread_barrier_t barrier;

void both_are_in(void) {}
void done(void) {}

int meet(void)
{
    if (pthread_barrier_wait(&barrier) == PTHREAD_BARRIER_SERIAL_THREAD)
        both_are_in();
    return pthread_barrier_wait(&barrier);
}

void *run(void *unused)
{
    meet();
    if (pthread_barrier_wait(&barrier) == PTHREAD_BARRIER_SERIAL_THREAD)
        done();
    pthread_barrier_wait(&barrier);
    return unused;
}

int main(void)
{
    pthread_t thread;
    pthread_barrier_init(&barrier, 0, 2);
    pthread_create(&thread, 0, run, 0);
    run(0);
    return pthread_join(thread, 0);
}
