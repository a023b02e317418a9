/* cause: use-after-free. A count is changed after its block is freed, which breaks the allocator's own list. */
#include "busy.h"

struct shared {
    long references;
    char name[40];
};

static OPAQUE struct shared *share(void) {
    struct shared *shared = malloc(sizeof *shared); /* allocated */
    shared->references = 1;
    return shared;
}

static OPAQUE void release(struct shared *shared) {
    if (--shared->references == 0) /* used */
        free(shared); /* freed */
}

int main(void) {
    struct shared *first = share(), *second = share();
    release(first);
    release(second);
    release(second);
    busy();
    for (int i = 0; i < 3; i++)
        share();
    return 0;
}
