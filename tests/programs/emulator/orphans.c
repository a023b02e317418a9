/* A parent and a child that both say "ready" and wait for ever. */
#include <stdio.h>
#include <unistd.h>

int main(void) {
    fork();
    dprintf(STDERR_FILENO, "ready\n");
    for (;;)
        pause();
}
