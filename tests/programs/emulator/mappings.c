/* Makes mappings of several kinds, with a second thread running. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { PAGE = 4096 };

char *pages, *moved, *on_heap;

void done(void) {}

static void *rest(void *unused) {
    for (;;)
        pause();
}

int main(void) {
    char on_stack[] = "stack";
    pthread_t thread;
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 64 * PAGE);
    pthread_create(&thread, &small, rest, NULL);
    on_heap = strdup("heap");

    pages = mmap(NULL, 5 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(pages + PAGE, 3 * PAGE, PROT_READ | PROT_WRITE | PROT_EXEC);
    strcpy(pages + 2 * PAGE, "sealed");
    mprotect(pages + 2 * PAGE, PAGE, PROT_READ);
    /* The emulator write-protects a page once it has run code there. */
#ifdef __aarch64__
    *(unsigned *)(pages + PAGE) = 0xd65f03c0; /* ret */
#else
    *(unsigned *)(pages + PAGE) = 0xe12fff1e; /* bx lr */
#endif
    ((void (*)(void))(pages + PAGE))();

    moved = mmap(NULL, PAGE, PROT_READ | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    moved = mremap(moved, PAGE, 64 * PAGE, MREMAP_MAYMOVE);
    done();
    return on_stack[0] != 's';
}
