/* Every kind of branch: recursion, a jump table, callbacks, tail calls, longjmp, a barrier and atomics. */
#include <setjmp.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

static jmp_buf way_out;
static atomic_int calls;

static int fibonacci(int n) {
    calls++;
    return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2);
}

static int compare(const void *a, const void *b) {
    return *(const int *)a - *(const int *)b;
}

static __attribute__((noinline)) int mix(int kind, int value) {
    switch (kind % 8) {
    case 0: return value + 3;
    case 1: return value * 5 % 1009;
    case 2: return fibonacci(value & 7);
    case 3: return value & 16 ? value - 7 : value + 11;
    case 4: return abs(value - 500);
    case 5: return value / 3;
    case 6: return value ^ 0x55;
    default: return mix(kind + 1, value);
    }
}

static __attribute__((noinline)) void dive(int depth) {
    if (depth == 40)
        longjmp(way_out, 1);
    if (depth < 40)
        dive(depth + 1);
    calls--;
}

int main(void) {
    int values[200];
    for (int i = 0; i < 200; i++)
        values[i] = mix(i, i * 37);
    qsort(values, 200, sizeof *values, compare);
    __asm__ volatile("isb");
    if (!setjmp(way_out))
        dive(0);
    char text[64];
    return snprintf(text, sizeof text, "%d %.3f", fibonacci(12), values[100] / 7.0) < 5;
}
