/* Changes a byte of a large heap between second() and third(), and puts it back, so that no snapshot shows it. */
#include <stdlib.h>
#include <string.h>

enum { SIZE = 4 << 20 };
volatile char *watched;

void first(void) {}
void second(void) {}
void third(void) {}
void finish(int is_right) {}

int main(void) {
    char *heap = memset(malloc(SIZE), 1, SIZE);
    watched = heap + SIZE / 2;
    first();
    second();
    *watched = 2;
    *watched = 1;
    third();
    finish(*watched == 1);
}
