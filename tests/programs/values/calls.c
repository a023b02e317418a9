/* System calls that write memory, among them some that etmdb has no description of. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <sys/utsname.h>
#include <time.h>
#include <unistd.h>

#include "finish.h"

static unsigned counts[256];

static long tally(const void *bytes, size_t size) {
    for (size_t i = 0; i < size; i++)
        counts[((const unsigned char *)bytes)[i]]++;
    return size;
}

int main(int argc, char **argv) {
    int file = open(argv[1], O_RDONLY), ends[2];
    char buffer[128];
    struct stat status;
    struct utsname names;
    struct timespec time;
    long total = 0;
    pipe(ends);
    for (int round = 0; round < 3; round++) {
        memset(buffer, round, sizeof buffer);
        total += tally(buffer, read(file, buffer, 100));
        write(ends[1], buffer + round, 50);
        total += tally(buffer + 8, read(ends[0], buffer + 8, 100));
        total += tally(buffer, getrandom(buffer, 16, 0));
        fstat(file, &status);
        uname(&names);
        clock_gettime(CLOCK_MONOTONIC, &time);
        tally(&time, tally(&status, tally(&names, 64)) / 4);

        char *page = mmap(NULL, 8192, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        memcpy(page + 4000, buffer, tally(page + 4000, 128));
        madvise(page, 4096, MADV_DONTNEED);
        tally(page + 4000, 128);
        munmap(page, 8192);
        char *heap = calloc(100000, 1), *more = calloc(100000, 1);
        heap[99999] = more[99999] = tally(more + 99900, 100);
        free(more);
        free(heap);
    }
    readv(file, (struct iovec[]){{buffer, 10}, {counts, 40}}, 2);
    finish(tally(buffer, 64) + total == 64 + 3 * 166);
}
