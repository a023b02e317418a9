/* Threads that write to the heap, to globals and to each other's stacks. */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "finish.h"

struct job {
    struct job *next;
    long weight;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct job *jobs;
static atomic_long done;

static void *work(void *shared) {
    for (int i = 1; i <= 40; i++) {
        struct job *job = malloc(sizeof *job);
        pthread_mutex_lock(&lock);
        *job = (struct job){jobs, i};
        jobs = job;
        if (i % 8 == 0)
            sched_yield();
        *(volatile long *)shared += i;
        pthread_mutex_unlock(&lock);
        done++;
    }
    return NULL;
}

int main(void) {
    pthread_t threads[3];
    long total = 0;
    for (int i = 0; i < 3; i++)
        pthread_create(&threads[i], NULL, work, &total);
    while (done < 100) {
        outcome = *(volatile long *)&total;
        sched_yield();
    }
    for (int i = 0; i < 3; i++)
        pthread_join(threads[i], NULL);
    for (struct job *job = jobs; job; job = job->next)
        total -= job->weight;
    finish(total == 0);
}
