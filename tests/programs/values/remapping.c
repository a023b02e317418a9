/* Shared memory that is gone by the next stop: a mapping that has been moved, and then a System V segment. */
#define _GNU_SOURCE
#include <sys/mman.h>
#include <sys/shm.h>
#include <unistd.h>

#include "finish.h"

static long through_file(void) {
    int file = memfd_create("shared", 0);
    ftruncate(file, 4096);
    void *old = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    void *place = mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    volatile long *moved = mremap(old, 4096, 4096, MREMAP_MAYMOVE | MREMAP_FIXED, place);
    long total = 0;
    for (long i = 0; i < 200; i++) {
        *moved = 1;
        pwrite(file, &i, sizeof i, 0);
        total += *moved;
    }
    munmap(place, 4096);
    return total;
}

static long through_segment(void) {
    int id = shmget(IPC_PRIVATE, 4096, 0600);
    volatile long *one = shmat(id, NULL, 0), *other = shmat(id, NULL, 0);
    shmctl(id, IPC_RMID, NULL);
    long total = 0;
    for (long i = 0; i < 200; i++) {
        *one = 1;
        *other = i;
        total += *one;
    }
    shmdt((void *)one);
    shmdt((void *)other);
    return total;
}

int main(void) {
    finish(through_file() + through_segment() == 199 * 200);
}
