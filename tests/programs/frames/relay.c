/* Three threads take six turns in a fixed order. Usage: relay [STATUS] */
#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>

#include "marks.h"

static sem_t go[3];

NOINLINE void take_turn(void) { sink++; }

NOINLINE void first_runner(void) { take_turn(); }
NOINLINE void second_runner(void) { take_turn(); }
NOINLINE void third_runner(void) { take_turn(); }

NOINLINE void *run(void *argument)
{
    static void (*const runners[])(void) = {first_runner, second_runner, third_runner};
    long me = (long)argument;
    for (int lap = 0; lap < 2; lap++) {
        sem_wait(&go[me]);
        runners[me]();
        sem_post(&go[(me + 1) % 3]);
    }
    return 0;
}

int main(int argc, char **argv)
{
    pthread_t threads[2];
    for (int i = 0; i < 3; i++)
        sem_init(&go[i], 0, i == 0);
    for (long i = 0; i < 2; i++)
        pthread_create(&threads[i], 0, run, (void *)(i + 1));
    run(0);
    for (int i = 0; i < 2; i++)
        pthread_join(threads[i], 0);
    done();
    return argc > 1 ? atoi(argv[1]) : 0;
}
