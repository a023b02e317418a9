/* Calls `tick` for ever, with a system call and a little work in between. */
#include <unistd.h>

volatile unsigned total;

void tick(void) {
    total++;
}

int main(void) {
    for (;;) {
        tick();
        for (int i = 0; i < 20; i++)
            total += i;
        getppid();
    }
}
