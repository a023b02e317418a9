/* Overwrites saved registers, which value recovery assumes intact until it learns otherwise. */
#include <stdlib.h>
#include <unistd.h>

#include "finish.h"

/* The first word of a frame record is the saved x29. Where it points is hidden by a trip through the kernel. */
static __attribute__((noipa)) void scribble(long *volatile record, int ends[2]) {
    long *target = record;
    write(ends[1], &target, sizeof target);
    read(ends[0], &target, sizeof target);
    target[1] = (long)finish;
}

static __attribute__((noipa)) long victim(int ends[2]) {
    scribble(__builtin_frame_address(0), ends);
    for (int i = 0; i < 300; i++)
        outcome += rand() % 7;
    return 1;
}

int main(void) {
    int ends[2];
    pipe(ends);
    return victim(ends) + 1;
}
