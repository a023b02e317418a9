/* The program that the benchmarks debug: subject steps | call | stops HEAP_MIB | threads ROUNDS | dive DEPTH */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static unsigned mix(unsigned value) {
    value = value * 1664525 + 1013904223;
    if (value >> 31)
        value ^= value >> 13;
    return value;
}

static unsigned churn(unsigned value, long rounds) {
    while (rounds--)
        value = mix(value);
    return value;
}

void mark(void) {}

static void steps(void) {
    unsigned value = churn(1, 1000);
    mark();
    churn(value, 1000);
}

static void call(void) {
    churn(1, 3800000);
    mark();
}

/* Each round dirties one page, however large the heap is. */
static void stops(size_t heap_mib) {
    size_t size = (heap_mib << 20) + 4096;
    char *heap = memset(malloc(size), 1, size);
    for (size_t round = 0;; round++) {
        heap[round * 4096 % size] = churn(round, 20);
        mark();
    }
}

static long dive(long depth) {
    if (depth)
        return dive(depth - 1) + 1;
    mark();
    return 0;
}

static int compare(const void *left, const void *right) {
    return strcmp(left, right);
}

static pthread_barrier_t start;

static void *work(void *rounds) {
    char words[50][16];
    unsigned value = (unsigned long)words;
    pthread_barrier_wait(&start);
    for (long round = 0; round < (long)rounds; round++) {
        for (int i = 0; i < 50; i++)
            snprintf(words[i], sizeof words[i], "%u", value = mix(value));
        qsort(words, 50, sizeof *words, compare);
    }
    return NULL;
}

static void threads(long rounds) {
    pthread_t workers[63];
    pthread_barrier_init(&start, NULL, 64);
    for (int i = 0; i < 63; i++)
        pthread_create(&workers[i], NULL, work, (void *)rounds);
    work((void *)rounds);
    for (int i = 0; i < 63; i++)
        pthread_join(workers[i], NULL);
}

int main(int argc, char **argv) {
    long number = argc > 2 ? atol(argv[2]) : 0;
    if (!strcmp(argv[1], "steps"))
        steps();
    else if (!strcmp(argv[1], "call"))
        call();
    else if (!strcmp(argv[1], "stops"))
        stops(number);
    else if (!strcmp(argv[1], "dive"))
        dive(number);
    else
        threads(number);
}
