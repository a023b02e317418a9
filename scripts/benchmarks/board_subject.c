// Usage: board_subject heap|calls COUNT
// Does COUNT million updates at random places of a 100 MiB heap, or COUNT system calls. It prints the seconds that took.

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { HEAP_BYTES = 100 << 20, WORDS = HEAP_BYTES / sizeof(long) };

static double now(void)
{
    struct timespec time;

    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void compute(long millions)
{
    volatile unsigned long *heap = memset(malloc(HEAP_BYTES), 1, HEAP_BYTES);
    unsigned long state = 1;

    for (long update = 0; update < millions * 1000000; update++) {
        for (int steps = 1 + state % 8; steps; steps--)
            state = (state ^ state >> 29) * 0xbf58476d1ce4e5b9 + 1;
        heap[state % WORDS] += state;
    }
}

static void make_calls(long count)
{
    int zero = open("/dev/zero", O_RDWR);
    char buffer[64];

    for (long call = 0; call < count; call += 2)
        if (read(zero, buffer, sizeof buffer) < 0 || write(zero, buffer, sizeof buffer) < 0)
            abort();
}

int main(int count, char **arguments)
{
    double start = now();

    if (count != 3)
        return 2;
    (strcmp(arguments[1], "heap") ? make_calls : compute)(atol(arguments[2]));
    printf("%.3f\n", now() - start);
    return 0;
}
