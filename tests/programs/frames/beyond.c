/* Maps far more of a file than there is, as the dynamic linker does for a moment and databases do for good. */
#define _GNU_SOURCE
#include <sys/mman.h>
#include <unistd.h>

char *mapped;

void mark(void) {}

int main(void) {
    int file = memfd_create("short", 0);
    write(file, "data", 4);
    mapped = mmap(NULL, 1 << 20, PROT_READ | PROT_WRITE, MAP_PRIVATE, file, 0);
    mark();
    return mapped[0] != 'd';
}
