/* The main thread waits while another changes its variables. */
#include <pthread.h>
#include <unistd.h>

#include "marks.h"

int calls;

NOINLINE void hit(int round) {}

static void *work(void *total)
{
    usleep(200000);
    for (int round = 0; round < 5; round++) {
        *(int *)total += 10;
        calls++;
        hit(round);
    }
    return 0;
}

int main(void)
{
    int total = 0;
    pthread_t thread;
    pthread_create(&thread, 0, work, &total);
    pthread_join(thread, 0);
    done();
}
