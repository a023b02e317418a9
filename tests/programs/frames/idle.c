/* One thread waits for ever while the other counts. */
#include <pthread.h>
#include <unistd.h>

#include "marks.h"

volatile int count;

static void *idle(void *unused) { return (void *)(long)pause(); }

NOINLINE void halfway(void) { sink++; }

int main(void)
{
    pthread_t thread;
    pthread_create(&thread, 0, idle, 0);
    usleep(100000);
    begin();
    count = 1;
    halfway();
    count = 2;
    done();
}
