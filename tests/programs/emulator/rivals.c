/* Two threads that never wait, and run through one function. */
#include <pthread.h>

volatile long counts[2];

void count(long who) {
    counts[who]++;
}

void both_running(void) {}

static void *rival(void *unused) {
    for (;;)
        count(1);
}

int main(void) {
    pthread_t thread;
    pthread_create(&thread, 0, rival, 0);
    while (!counts[1]) {}
    both_running();
    while (counts[0] < 1500)
        count(0);
}
