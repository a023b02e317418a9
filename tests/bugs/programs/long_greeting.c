/* cause: stack-smash. A name is too long for its buffer, which the stack protector notices at the return. */
#include <stdio.h>
#include <string.h>

#include "busy.h"

static OPAQUE void greet(const char *name) {
    char buffer[16];
    strcpy(buffer, name); /* overflowed */
    printf("%u %.4s\n", busy(), buffer);
} /* raised */

int main(void) {
    greet("a name that is much too long");
    return 0;
}
