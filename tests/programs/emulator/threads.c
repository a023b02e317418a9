/* Four threads each call visit() 25 times, and make a system call between calls so that they interleave. */
#include <pthread.h>
#include <sched.h>

__thread long visits;

void visit(long worker) {
    visits++;
}

static void *work(void *worker) {
    for (int i = 0; i < 25; i++) {
        visit((long)worker);
        sched_yield();
    }
    return (void *)visits;
}

int main(void) {
    pthread_t threads[4];
    long total = 0;
    for (long i = 0; i < 4; i++)
        pthread_create(&threads[i], 0, work, (void *)i);
    for (int i = 0; i < 4; i++) {
        void *result;
        pthread_join(threads[i], &result);
        total += (long)result;
    }
    return total != 100;
}
