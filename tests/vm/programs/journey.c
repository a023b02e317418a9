// Executes the same few hundred instructions on every run, with no C library: recursion, indirect calls, a signal
// handler that returns through the vDSO, and a move to each CPU. It first reads a byte, so that a debugger has time to
// attach. ROUNDS sets the length of a loop. With DETOURS, it then makes that many calls in an order that does not repeat.

#include <sys/syscall.h>

#define SIGUSR1 10

int watched;

static inline long call(long number, long a, long b, long c, long d)
{
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b;
    register long x2 __asm__("x2") = c, x3 __asm__("x3") = d;
    __asm__ volatile("svc #0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3) : "memory");
    return x0;
}

__attribute__((noipa)) int fibonacci(int n)
{
    return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2);
}

__attribute__((noipa)) void nothing(void)
{
}

__attribute__((noipa)) void handler(int signal)
{
    watched = signal;
}

__attribute__((noipa)) void system_calls(void)
{
    long action[4] = {(long)handler};
    call(SYS_rt_sigaction, SIGUSR1, (long)action, 0, 8);
    call(SYS_kill, call(SYS_getpid, 0, 0, 0, 0), SIGUSR1, 0, 0);
}

__attribute__((noipa)) void migrate(long mask)
{
    call(SYS_sched_setaffinity, 0, sizeof mask, (long)&mask, 0);
}

__attribute__((noipa)) void repeat(void (*function)(void), int rounds)
{
    while (rounds--) {
        function();
        function();
        function();
        function();
    }
}

#ifdef DETOURS
__attribute__((noipa)) void north(void) {}
__attribute__((noipa)) void east(void) {}
__attribute__((noipa)) void south(void) {}
__attribute__((noipa)) void west(void) {}

__attribute__((noipa)) void wander(void)
{
    static void (*const ways[])(void) = {north, east, south, west};
    unsigned state = 1;

    for (int detour = 0; detour < DETOURS; detour++) {
        state = state * 1103515245 + 12345;
        ways[state >> 30]();
    }
}
#endif

__attribute__((noipa)) void finish(void)
{
    call(SYS_exit_group, 0, 0, 0, 0);
}

void _start(void)
{
    char byte;
    call(SYS_read, 0, (long)&byte, 1, 0);
    fibonacci(5);
    system_calls();
    for (long mask = 1; mask <= 3; mask++) {
        migrate(mask);
        fibonacci(2);
    }
    repeat(nothing, ROUNDS);
#ifdef DETOURS
    wander();
#endif
    finish();
}
