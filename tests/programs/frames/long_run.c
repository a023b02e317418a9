/* Makes a long trace, presses Ctrl-C in the GDB that `gdb` names, and ends once the file in its argument exists. */
#include <signal.h>
#include <unistd.h>

int gdb;
static volatile long latest;

static void turn(long number) {
    latest = number;
}

static void (*volatile next)(long) = turn;

void mark(void) {}

int main(int argc, char **argv) {
    for (long number = 1; number <= 8000000; number++)
        next(number);
    mark();
    if (gdb)
        kill(gdb, SIGINT);
    while (access(argv[1], F_OK) != 0)
        usleep(100000);
}
