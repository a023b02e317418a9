// Usage: queue JOBS
// A work queue whose threads fight for one mutex. The main thread allocates the jobs, and three workers free them.

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

enum { WORKERS = 3, CAPACITY = 64, STEPS = 400 };

struct job {
    struct job *next;
    unsigned long seed;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t has_job = PTHREAD_COND_INITIALIZER, has_room = PTHREAD_COND_INITIALIZER;
static struct job *first, **last = &first;
static int waiting, is_closed;
static unsigned long total;

static unsigned long work(unsigned long value)
{
    for (int step = 0; step < STEPS; step++)
        value = (value ^ value >> 29) * 0xbf58476d1ce4e5b9 + step;
    return value;
}

// Adds the result of the last job to the total, and returns the next job, or NULL if there will be none.
static struct job *take(unsigned long result)
{
    pthread_mutex_lock(&lock);
    total += result;
    while (!first && !is_closed)
        pthread_cond_wait(&has_job, &lock);
    struct job *job = first;
    if (job && !(first = job->next))
        last = &first;
    if (job && --waiting == CAPACITY / 2)
        pthread_cond_signal(&has_room);
    pthread_mutex_unlock(&lock);
    return job;
}

static void *worker(void *unused)
{
    unsigned long result = 0;

    for (struct job *job; (job = take(result)); free(job))
        result = work(job->seed);
    return unused;
}

static void put(unsigned long seed)
{
    struct job *job = malloc(sizeof *job);

    *job = (struct job){.seed = seed};
    pthread_mutex_lock(&lock);
    while (waiting == CAPACITY)
        pthread_cond_wait(&has_room, &lock);
    *last = job;
    last = &job->next;
    waiting++;
    pthread_cond_signal(&has_job);
    pthread_mutex_unlock(&lock);
}

int main(int count, char **arguments)
{
    unsigned long jobs = count > 1 ? strtoul(arguments[1], NULL, 10) : 0;
    pthread_t workers[WORKERS];

    for (int n = 0; n < WORKERS; n++)
        pthread_create(&workers[n], NULL, worker, NULL);
    for (unsigned long seed = 0; seed < jobs; seed++)
        put(seed);
    pthread_mutex_lock(&lock);
    is_closed = 1;
    pthread_cond_broadcast(&has_job);
    pthread_mutex_unlock(&lock);
    for (int n = 0; n < WORKERS; n++)
        pthread_join(workers[n], NULL);
    printf("%lx\n", total);
    return 0;
}
