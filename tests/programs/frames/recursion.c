/* Crashes as many calls deep as its argument says, in frames of two sizes. */
#include <stdlib.h>

static long bottom;
static int *volatile nowhere;

long dive(long depth);

long swim(long depth) {
    volatile long ballast[5] = {depth};
    return dive(ballast[0] + 1) + 1;
}

long dive(long depth) {
    if (depth == bottom)
        return *nowhere;
    return (depth % 1000 == 7 ? swim(depth) : dive(depth + 1)) + 1;
}

int main(int argc, char **argv) {
    bottom = atol(argv[argc - 1]);
    return dive(0);
}
