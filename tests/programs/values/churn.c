/* Fills a history at an even pace with trace, system calls and changed pages: churn ROUNDS TABLE_MIB */
#include <stdlib.h>
#include <unistd.h>

enum { WORDS_PER_PAGE = 4096 / sizeof(long) };

/* How many rounds have ended. The last of them has left its number in its page of the table. */
long done;
long *table, pages;
unsigned long digest;

static void add(long round) {
    digest += round;
}

static void mix(long round) {
    digest = digest * 33 ^ round;
}

int main(int argc, char **argv) {
    static void (*const steps[])(long) = {add, mix};
    long rounds = atol(argv[1]);
    pages = atol(argv[2]) * 256 + 2;
    table = calloc(pages, 4096);
    for (; done < rounds; done++) {
        steps[digest >> 7 & 1](done);
        table[done % pages * WORDS_PER_PAGE] = done;
        if (done % 1024 == 0)
            getppid();
    }
    return 0;
}
