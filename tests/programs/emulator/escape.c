/* Leaves the emulator's control, in the way that its argument names. */
#include <signal.h>
#include <string.h>
#include <unistd.h>

int main(int argc, char **argv) {
    if (strcmp(argv[1], "exec") == 0)
        execl("/bin/sh", "sh", "-c", "exit 5", (char *)0);
    raise(SIGKILL);
}
