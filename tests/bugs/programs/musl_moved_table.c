/* cause: use-after-free. A pointer into a table outlives the table's growth. It is linked with musl. */
#include <string.h>

#include "busy.h"

struct entry {
    const char *key;
    long value;
};

static struct entry *table, *favourite;

static OPAQUE void grow(size_t count) {
    table = realloc(table, count * sizeof *table); /* allocated, freed */
}

static OPAQUE char *new_line(void) {
    return memset(malloc(4 * sizeof *table), '-', 4 * sizeof *table); /* reused, too */
}

int main(void) {
    grow(4);
    table[1] = (struct entry){"tea", 2};
    favourite = &table[1];
    grow(400);
    for (int i = 0; i < 40; i++)
        new_line();
    return busy() + *(*(struct entry *volatile *)&favourite)->key; /* used */
}
