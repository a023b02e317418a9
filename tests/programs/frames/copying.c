/* A static program calls memcpy through a stub that has no symbol. */

#include <string.h>

char from[100], to[100];
volatile int length = 80;

void done(void) {}

int main(void) {
    memcpy(to, from, length);
    done();
    return 0;
}
