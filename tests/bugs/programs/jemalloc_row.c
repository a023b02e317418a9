/* cause: overflow. A row has one cell too few, and jemalloc puts nothing between it and the next block. */
#include "busy.h"

static OPAQUE long *new_row(int width) {
    return calloc(width, sizeof(long)); /* allocated */
}

static OPAQUE void number(long *row, int last) {
    for (int column = 0; column <= last; column++)
        row[column] = 1000 + column * column; /* overflowed */
}

int main(void) {
    static long total;
    long *row = new_row(6);
    long **volatile totals = malloc(6 * sizeof *totals);
    totals[0] = &total;
    number(row, 6);
    *totals[0] += busy();
    return 0;
}
