/* Two threads take turns by spinning, with no system call and with every signal blocked. */
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>

static atomic_long turn;

void take_turn(long player) {
    turn = !player;
}

static void *play(void *argument) {
    long player = (long)argument;
    for (int round = 0; round < 5; round++) {
        while (turn != player) {}
        take_turn(player);
    }
    return 0;
}

int main(void) {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, 0);
    pthread_t other;
    pthread_create(&other, 0, play, (void *)1);
    play(0);
    return pthread_join(other, 0);
}
