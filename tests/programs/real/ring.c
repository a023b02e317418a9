// Usage: ring JOBS
// A work queue whose threads fight for one mutex. The main thread puts jobs in a ring, and three workers copy them out.

#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

enum { WORKERS = 3, CAPACITY = 64, STEPS = 400 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t has_job = PTHREAD_COND_INITIALIZER, has_room = PTHREAD_COND_INITIALIZER;
static unsigned long ring[CAPACITY], added, taken, total;
static bool is_closed;

static void *worker(void *unused)
{
    for (unsigned long value = 0;;) {
        pthread_mutex_lock(&lock);
        total += value;
        while (taken == added && !is_closed)
            pthread_cond_wait(&has_job, &lock);
        bool is_done = taken == added;
        if (!is_done)
            value = ring[taken++ % CAPACITY];
        if (added - taken == CAPACITY / 2)
            pthread_cond_signal(&has_room);
        pthread_mutex_unlock(&lock);
        if (is_done)
            return unused;
        for (int step = 0; step < STEPS; step++)
            value = (value ^ value >> 29) * 0xbf58476d1ce4e5b9 + step;
    }
}

int main(int count, char **arguments)
{
    unsigned long jobs = count > 1 ? strtoul(arguments[1], NULL, 10) : 0;
    pthread_t workers[WORKERS];

    for (int n = 0; n < WORKERS; n++)
        pthread_create(&workers[n], NULL, worker, NULL);
    for (unsigned long seed = 0; seed < jobs; seed++) {
        pthread_mutex_lock(&lock);
        while (added - taken == CAPACITY)
            pthread_cond_wait(&has_room, &lock);
        ring[added++ % CAPACITY] = seed;
        pthread_cond_signal(&has_job);
        pthread_mutex_unlock(&lock);
    }
    pthread_mutex_lock(&lock);
    is_closed = true;
    pthread_cond_broadcast(&has_job);
    pthread_mutex_unlock(&lock);
    for (int n = 0; n < WORKERS; n++)
        pthread_join(workers[n], NULL);
    printf("%lx\n", total);
    return 0;
}
