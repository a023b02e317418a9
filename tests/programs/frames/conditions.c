/* Passes over values of many types, for the conditions of breakpoints. Each pass is the same, and ends at `edge`.
   The argument is the number of turns in a pass. */
#include <stdlib.h>

#define KEPT __attribute__((noipa))

struct item {
    signed char tiny;
    unsigned char byte;
    short half;
    unsigned short word;
    int low : 3;
    unsigned middle : 11;
    long long high : 37;
    unsigned long long wide;
    double ratio;
    struct item *next;
};

struct item items[2], *current = items, *nothing;
volatile int turn, sink;

KEPT void edge(void) { sink = 0; }

KEPT int twice(int number) { return 2 * number; }

KEPT void visit(int i, signed char small, unsigned short large, double real) {
    sink = i + small + large + (int)real;
}

/* With optimisation, `below` is only a formula in terms of the argument's register. */
KEPT void formula(int number) {
    int below = number - 1;
    sink = number; /* in formula */
    (void)below;
}

/* The line after the call starts at its return address. */
KEPT void caller(int i) {
    formula(i);
    sink = 1; /* after the call */
    sink = 2;
}

KEPT void fill(int i) {
    items[0].next = &items[1];
    items[1] = (struct item){i * 20, i * 20, i * 3000, i * 3000, i, i * 100, i * 5000000000LL, i, i / 2.0, items};
}

int main(int argc, char **argv) {
    int turns = argc > 1 ? atoi(argv[1]) : 12;
    for (int pass = 0; pass < 1000; pass++) {
        edge();
        for (int i = -6; i < turns - 6; i++) {
            turn = i;
            fill(i);
            visit(i, i * 30, i * 7000, i / 2.0);
            caller(i);
        }
    }
    return 0;
}
