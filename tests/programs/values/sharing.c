/* Shared memory that changes between a store and a load: through another mapping, and through its file. */
#define _GNU_SOURCE
#include <sys/mman.h>
#include <unistd.h>

#include "finish.h"

int main(void) {
    int file = memfd_create("shared", 0);
    ftruncate(file, 4096);
    volatile long *one = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    volatile long *other = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    long total = 0;
    for (long i = 0; i < 200; i++) {
        one[0] = one[1] = 1;
        other[0] = i;
        pwrite(file, &i, sizeof i, sizeof i);
        total += one[0] + one[1];
    }
    finish(total == 199 * 200);
}
