/* Runs 50 rounds that are all alike, and comes to mark() after each. With an argument, it raises SIGINT there too. */
#include <signal.h>

static unsigned total;

static void add(unsigned value) {
    total += value & 1 ? value : 3;
}

void mark(void) {}

static void carry_on(int signal) {}

static void play(int interrupts) {
    for (int round = 0; round < 50; round++) {
        for (unsigned i = 0; i < 5000; i++)
            add(i);
        mark();
        if (interrupts)
            raise(SIGINT);
    }
}

int main(int argc, char **argv) {
    signal(SIGINT, carry_on);
    play(argc > 1);
}
