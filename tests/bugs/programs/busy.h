/* Work that puts more than ten million instructions, and many calls of the allocator, between a bug and its crash. */
#pragma once
#include <stdlib.h>

#define OPAQUE __attribute__((noipa))

static OPAQUE unsigned busy(void) {
    unsigned sum = 0;
    for (unsigned round = 0; round < 4000; round++) {
        volatile unsigned *cells = (unsigned *)malloc(200 * sizeof *cells);
        for (unsigned i = 0; i < 200; i++)
            cells[i] = round * i;
        for (unsigned i = 0; i < 400; i++)
            sum = sum * 31 + cells[i % 200];
        free((void *)cells);
    }
    return sum;
}
