/* Has memory of every kind that a snapshot must hold, and changes a little of it between two calls of look(). */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { PAGE = 4096, HEAP = 1024 * PAGE };

char *heap, *hidden, *reserved, *file, *shared;

static char *map(size_t size, int protection, int flags, int descriptor) {
    char *start = mmap(NULL, size, protection, flags, descriptor, 0);
    if (start == MAP_FAILED)
        abort();
    return start;
}

__attribute__((noinline)) void look(void) {
    __asm__ volatile("" ::: "memory");
}

int main(int argc, char **argv) {
    int private = MAP_PRIVATE | MAP_ANONYMOUS, writable = PROT_READ | PROT_WRITE;
    heap = memset(map(HEAP, writable, private, -1), 'h', HEAP);
    hidden = memset(map(PAGE, writable, private, -1), 'p', PAGE);
    mprotect(hidden, PAGE, PROT_NONE);
    reserved = map(HEAP, PROT_NONE, private, -1);
    file = map(PAGE, PROT_READ, MAP_PRIVATE, open(argv[1], O_RDONLY));
    shared = map(PAGE, writable, MAP_SHARED | MAP_ANONYMOUS, -1);
    look();
    heap[10 * PAGE] = 'x';
    memset(heap + 20 * PAGE, 0, PAGE);
    munmap(heap + 30 * PAGE, PAGE);
    look();
    if (argc > 2)
        abort();
    return 0;
}
