/* Usage: accidents wild|null|smash|handler */
#include <signal.h>
#include <string.h>

#include "marks.h"

NOINLINE int leaf(int n) { return n + 1; }

NOINLINE int dispatch(int (*target)(int))
{
    return target(leaf(1)) + 1;
}

NOINLINE void fill(char *bytes, int count)
{
    for (int i = 0; i < count; i++)
        ((volatile char *)bytes)[i] = 'A';
}

/* GCC keeps a function's frame record below its arrays, so it is the caller's that this overruns. */
NOINLINE void overrun(void)
{
    char bytes[16];
    fill(bytes, 16 + 24);
    sink += leaf(2);
}

NOINLINE void victim(void)
{
    overrun();
    sink += leaf(3);
}

NOINLINE void crash_in_handler(int number)
{
    sink += dispatch(0) + number;
}

int main(int argc, char **argv)
{
    begin();
    if (!strcmp(argv[argc - 1], "smash"))
        victim();
    if (!strcmp(argv[argc - 1], "handler")) {
        signal(SIGUSR1, crash_in_handler);
        raise(SIGUSR1);
    }
    sink += dispatch(strcmp(argv[argc - 1], "null") ? (int (*)(int))0x123456789a0 : 0);
    done();
    return 0;
}
