/* cause: deadlock. Two transfers lock the same accounts in opposite orders. */
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#include "busy.h"

static pthread_mutex_t savings = PTHREAD_MUTEX_INITIALIZER, checking = PTHREAD_MUTEX_INITIALIZER;
static pthread_barrier_t both_hold_one;

static void *transfer(void *from) {
    pthread_mutex_lock(from); /* locked */
    busy();
    if (pthread_barrier_wait(&both_hold_one)) {
        fclose(fopen("hanging", "w"));
        alarm(4);
    }
    pthread_mutex_lock(from == &savings ? &checking : &savings); /* waits */
    return NULL;
}

int main(void) {
    pthread_t thread;
    pthread_barrier_init(&both_hold_one, NULL, 2);
    pthread_create(&thread, NULL, transfer, &savings);
    transfer(&checking);
    return 0;
}
