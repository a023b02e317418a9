// Reads a secret from the file `secret`, has it in registers and in a signal frame, and erases it before it ends.
// With an argument it aborts.

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

char secret[17];
int stage;

static void on_signal(int signal)
{
    stage = 2;
}

static void erase(void)
{
    explicit_bzero(secret, sizeof secret);
}

int main(int argc, char **argv)
{
    unsigned long words[2];
    stage = 1;
    signal(SIGUSR1, on_signal);
    if (read(open("secret", O_RDONLY), secret, 16) != 16)
        return 1;
    memcpy(words, secret, 16);
    erase();
    // kill ignores its later arguments.
    syscall(129, getpid(), SIGUSR1, words[0], words[1]);
    explicit_bzero(words, sizeof words);
    stage = 3;
    if (argc > 1)
        abort();
    return 5;
}
