/* Calls look() with the address of a local variable, on stacks of several kinds, and exits. */
#include <alloca.h>
#include <pthread.h>
#include <setjmp.h>
#include <ucontext.h>

#include "marks.h"

NOINLINE void look(volatile long *pointer) { sink += *pointer; }

NOINLINE void holder(long value)
{
    volatile long local = value;
    look(&local);
    sink++;
}

NOINLINE void below_alloca(int size)
{
    volatile char *bytes = alloca(size);
    bytes[0] = 1;
    holder(2);
    sink++;
}

static jmp_buf escape;

NOINLINE void twice(int depth)
{
    if (depth == 2 && setjmp(escape))
        holder(3);
    else if (depth == 0)
        longjmp(escape, 1);
    else
        twice(depth - 1);
    sink++;
}

static void coroutine(void)
{
    holder(4);
    sink++;
}

static void *worker(void *unused)
{
    holder(5);
    return 0;
}

int main(int argc, char **argv)
{
    static char stack[1 << 14];
    static ucontext_t own, other;
    pthread_t thread;

    holder(1);
    below_alloca(100 * argc);
    twice(2);
    getcontext(&other);
    other.uc_stack = (stack_t){stack, 0, sizeof stack};
    other.uc_link = &own;
    makecontext(&other, coroutine, 0);
    swapcontext(&own, &other);
    pthread_create(&thread, 0, worker, 0);
    pthread_join(thread, 0);
}
