/* Usage: accidents wild|null|smash|handler|longjmp|skip|overflow */
#include <setjmp.h>
#include <signal.h>
#include <string.h>
#include <ucontext.h>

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

static jmp_buf escape;

NOINLINE void fail(void) { longjmp(escape, 1); }

NOINLINE void evaluate(int depth)
{
    if (depth == 3 && setjmp(escape))
        return;
    if (depth == 0)
        fail();
    else
        evaluate(depth - 1);
    sink++;
}

NOINLINE void skip_two(int number, siginfo_t *info, void *context) { ((ucontext_t *)context)->uc_mcontext.pc += 8; }

NOINLINE void trip(void)
{
    sigaction(SIGILL, &(struct sigaction){.sa_sigaction = skip_two, .sa_flags = SA_SIGINFO}, 0);
    __asm__ volatile("udf #0; udf #0");
}

NOINLINE int forever(int n) { return forever(n + 1) + 1; }

int main(int argc, char **argv)
{
    begin();
    if (!strcmp(argv[argc - 1], "smash"))
        victim();
    if (!strcmp(argv[argc - 1], "handler")) {
        signal(SIGUSR1, crash_in_handler);
        raise(SIGUSR1);
    }
    if (!strcmp(argv[argc - 1], "longjmp"))
        evaluate(3);
    else if (!strcmp(argv[argc - 1], "skip"))
        trip();
    else if (!strcmp(argv[argc - 1], "overflow"))
        sink += forever(0);
    else
        sink += dispatch(strcmp(argv[argc - 1], "null") ? (int (*)(int))0x123456789a0 : 0);
    done();
    return 0;
}
