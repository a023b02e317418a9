/* Changes a large heap in every way that it can, and calls look() after each. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PAGE = 4096, MIB = 1 << 20, HEAP = 16 * MIB, PART = 4 * MIB };
enum { ANONYMOUS = MAP_PRIVATE | MAP_ANONYMOUS, WRITABLE = PROT_READ | PROT_WRITE };

char *heap;
static int ends[2];

__attribute__((noinline)) void look(void) {
    __asm__ volatile("" ::: "memory");
}

static void *checked(void *result) {
    if (result == MAP_FAILED)
        abort();
    return result;
}

static void check(long result) {
    if (result < 0)
        abort();
}

/* Makes each page differ from all others. */
static char *fill(char *start, size_t size) {
    static long serial;
    for (size_t offset = 0; offset < size; offset += PAGE)
        *(long *)(start + offset) = ++serial;
    return start;
}

/* Returns memory that has a gap on each side, so that it is a mapping of its own. */
static char *map(size_t size) {
    char *gap = checked(mmap(NULL, size + 2 * PAGE, PROT_NONE, ANONYMOUS, -1, 0));
    return fill(checked(mmap(gap + PAGE, size, WRITABLE, ANONYMOUS | MAP_FIXED, -1, 0)), size);
}

static void *wait_for_input(void *unused) {
    check(read(ends[0], heap + 9 * PAGE, 5));
    return NULL;
}

static void write_pages(void) {
    heap[PAGE]++;
    look();
    heap[PAGE]++;
    look();
    /* These are more runs than the kernel lists at once. */
    for (size_t offset = 0; offset < HEAP; offset += 2 * PAGE)
        heap[offset]++;
    look();
    check(pipe(ends));
    check(write(ends[1], "kernel", 6));
    check(read(ends[0], heap + 3 * PAGE - 3, 6));
    look();
    pthread_t reader;
    pthread_create(&reader, NULL, wait_for_input, NULL);
    look();
    check(write(ends[1], "later", 5));
    pthread_join(reader, NULL);
    look();
}

static void discard_pages(void) {
    check(madvise(heap + 20 * PAGE, 2 * PAGE, MADV_DONTNEED));
    check(madvise(heap + MIB, MIB, MADV_DONTNEED));
    check(madvise(heap + 30 * PAGE, PAGE, MADV_DONTNEED));
    (void)*(volatile char *)(heap + 30 * PAGE);
    look();
    fill(heap + 20 * PAGE, PAGE);
    fill(heap + MIB, MIB);
    look();
}

static void protect_pages(void) {
    fill(heap, PART);
    check(mprotect(heap, PART, PROT_NONE));
    look();
    check(mprotect(heap, PART, WRITABLE));
    heap[5 * PAGE]++;
    check(mprotect(heap, PART, PROT_READ));
    look();
    check(mprotect(heap, PART, WRITABLE));
    heap[6 * PAGE]++;
    look();
}

static void fork_and_write(void) {
    check(pipe(ends));
    pid_t child = fork();
    heap[(child ? 7 : 8) * PAGE]++;
    if (!child) {
        close(ends[1]);
        _exit(read(ends[0], heap, 1) != 1);
    }
    look();
    heap[10 * PAGE]++;
    check(write(ends[1], "", 1));
    check(waitpid(child, NULL, 0));
    heap[11 * PAGE]++;
    look();
}

static void move_pages(void) {
    char *first = map(PART), *second = map(PART), *spare = map(2 * PART);
    int fixed = MREMAP_MAYMOVE | MREMAP_FIXED;
    look();
    checked(mremap(first, PART, PART, fixed, spare));
    checked(mremap(second, PART, PART, fixed, first));
    checked(mremap(spare, PART, PART, fixed, second));
    first[0]++;
    look();
    first[0]++;
    second[PAGE]++;
    look();
    /* Some pages go into the middle of a mapping, and some to its end. */
    checked(mremap(first, MIB, MIB, fixed, heap + PART));
    checked(mremap(first + MIB, MIB, MIB, fixed, heap + HEAP - MIB));
    look();
    check(madvise(second + MIB, MIB, MADV_DONTNEED));
    look();
    second = checked(mremap(second, PART, 2 * PART, MREMAP_MAYMOVE));
    fill(second + PART, PART);
    look();
}

/* The pieces of a mapping must merge again, or it could not grow. */
static void split_and_join(void) {
    char *start = map(PART);
    check(mprotect(start + PAGE, PAGE, PROT_NONE));
    look();
    check(mprotect(start + PAGE, PAGE, WRITABLE));
    fill(checked(mremap(start, PART, 2 * PART, MREMAP_MAYMOVE)), 3 * PAGE);
    look();
}

static void map_over_pages(const char *path) {
    checked(mmap(heap + 2 * PART, PART, WRITABLE, ANONYMOUS | MAP_FIXED, -1, 0));
    fill(heap + 2 * PART + PAGE, PART - 2 * PAGE);
    look();
    char *file = checked(mmap(heap, PART, WRITABLE, MAP_PRIVATE | MAP_FIXED, open(path, O_RDONLY), 0));
    look();
    fill(file, PART);
    look();
    check(madvise(file + PAGE, PAGE, MADV_DONTNEED));
    look();
    check(munmap(heap + 2 * PART, PART));
    look();
}

static void move_the_break(void) {
    char *start = fill(checked(sbrk(PART)), PART);
    look();
    checked(sbrk(-MIB));
    checked(sbrk(2 * MIB));
    start[PART]++;
    look();
}

static void use_huge_pages(void) {
    char *huge = checked(mmap(NULL, 2 * PART, WRITABLE, ANONYMOUS, -1, 0));
    madvise(huge, 2 * PART, MADV_HUGEPAGE);
    fill(huge, 2 * PART);
    look();
    huge[PART]++;
    look();
    huge[PART + PAGE]++;
    check(madvise(huge + 2 * MIB, PAGE, MADV_DONTNEED));
    look();
}

int main(int argc, char **argv) {
    heap = map(HEAP);
    look();
    write_pages();
    discard_pages();
    protect_pages();
    fork_and_write();
    move_pages();
    split_and_join();
    map_over_pages(argv[1]);
    move_the_break();
    use_huge_pages();
    return 0;
}
