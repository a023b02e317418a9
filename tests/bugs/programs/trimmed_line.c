/* cause: invalid-free. A line is trimmed, and the pointer to its start is lost. */
#include <string.h>

#include "busy.h"

static char *volatile line;

static OPAQUE void read_line(const char *text) {
    line = strdup(text); /* allocated, stored */
}

static OPAQUE void trim(void) {
    line += strspn(line, " "); /* stored */
}

int main(void) {
    read_line("   indented");
    trim();
    busy();
    free(line); /* freed */
    return 0;
}
