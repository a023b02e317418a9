/* For scripts/bench: sorts, formats and parses numbers for as many rounds as it is told, and times itself. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { COUNT = 10000 };

static int compare(const void *left, const void *right) {
    unsigned a = *(const unsigned *)left, b = *(const unsigned *)right;
    return (a > b) - (a < b);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int argc, char **argv) {
    static unsigned numbers[COUNT];
    unsigned seed = 1;
    double start = now();
    for (int round = atoi(argv[1]); round > 0; round--) {
        for (int i = 0; i < COUNT; i++) {
            char text[16];
            snprintf(text, sizeof text, "%u", seed = seed * 1664525 + 1013904223);
            numbers[i] = strtoul(text, 0, 10);
        }
        qsort(numbers, COUNT, sizeof *numbers, compare);
    }
    fprintf(stderr, "seconds: %f\n", now() - start);
    return 0;
}
