/* Sets a limit, works for a long time, and then clears the limit by mistake: long_service ROUNDS [HEAP_MIB] */
#include <stdlib.h>
#include <string.h>

/* The digest changes all the time, so the limit's page does too. The name has a page to itself. */
struct service {
    int limit;
    unsigned digest;
    char spacing[8192];
    char name[8192];
} *service;

char *heap;

static void configure(void) {
    service = calloc(1, sizeof *service);
    service->limit = 10;
    service->name[0] = 's';
}

static void work(long rounds) {
    for (long round = 0; round < rounds; round++)
        service->digest = service->digest * 33 + round;
}

static void reload(int limit) {
    service->limit = limit;
}

int main(int argc, char **argv) {
    size_t size = (argc > 2 ? (size_t)atol(argv[2]) << 20 : 0) + 8;
    heap = malloc(size);
    for (size_t offset = 0; offset < size; offset += 512)
        heap[offset] = offset / 512 % 100 + 1;
    configure();
    work(atol(argv[1]));
    reload(0);
    heap[0] = heap[size - 8] = 0;
    service->digest = 0;
    if (!service->limit)
        abort();
}
