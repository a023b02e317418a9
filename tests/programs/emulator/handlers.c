/* Ignores SIGUSR2, and takes SIGUSR1 twice: as it runs, and in a wait that has all other signals blocked. */
#define _GNU_SOURCE
#include <poll.h>
#include <signal.h>

volatile int handled;

void on_signal(int number, siginfo_t *info, void *context) {
    handled++;
}

int main(void) {
    struct sigaction action = {.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO};
    sigfillset(&action.sa_mask);
    sigaction(SIGUSR1, &action, 0);
    signal(SIGUSR2, SIG_IGN);
    raise(SIGUSR1);

    sigprocmask(SIG_BLOCK, &action.sa_mask, 0);
    raise(SIGUSR1);
    sigdelset(&action.sa_mask, SIGUSR1);
    ppoll(0, 0, 0, &action.sa_mask);
    return handled;
}
