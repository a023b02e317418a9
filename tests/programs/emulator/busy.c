/* Says "ready", and then waits in the way that its argument names until the debugger sets `done`. */
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

volatile int done;

static void spin(int signal) {
    dprintf(STDERR_FILENO, "ready\n");
    while (!done) {}
}

int main(int argc, char **argv) {
    if (strcmp(argv[1], "spin") == 0) {
        spin(0);
    } else if (strcmp(argv[1], "handler") == 0) {
        struct sigaction action = {.sa_handler = spin};
        sigfillset(&action.sa_mask);
        sigaction(SIGALRM, &action, 0);
        raise(SIGALRM);
    } else {
        dprintf(STDERR_FILENO, "ready\n");
        /* A stop must not cut a sleep short. */
        while (!done)
            if (nanosleep(&(struct timespec){.tv_nsec = 300000000}, 0) != 0)
                return 1;
    }
    return 0;
}
