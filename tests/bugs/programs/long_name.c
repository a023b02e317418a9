/* cause: overflow. A name is too long for its block, and runs into the pointer of the next. */
#include <string.h>

#include "busy.h"

struct account {
    long *balance;
    long number[3];
};

static OPAQUE char *new_name(void) {
    return malloc(sizeof(struct account)); /* allocated */
}

static OPAQUE void rename_to(char *name, const char *text) {
    strcpy(name, text); /* overflowed */
}

int main(void) {
    static long balance;
    busy();
    char *name = new_name();
    struct account *volatile account = malloc(sizeof *account);
    account->balance = &balance;
    rename_to(name, "The Worshipful Company of Makers of Playing Cards, London");
    *account->balance += busy();
    return 0;
}
