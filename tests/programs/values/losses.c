/* Loses one value to a timer and one to shared memory, and then all memory to a store through the second. */
#include <stdlib.h>
#include <sys/mman.h>

struct node {
    long *target;
};

long started, kept = 7, slot;
struct node *shared;

static void checkpoint(void) {}

int main(void) {
    __asm__ volatile("mrs %0, cntvct_el0" : "=r"(started));
    shared = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    shared->target = &slot;
    long *copy = shared->target;
    checkpoint();
    *copy = 1;
    checkpoint();
    /* Nothing near the end shows these values to inference. */
    for (long round = 0; round < 100000; round++)
        started = kept = round;
    abort();
}
