/* Control that does not follow calls and returns: signals, longjmp and coroutines. */
#include <setjmp.h>
#include <signal.h>
#include <ucontext.h>

#include "marks.h"

static jmp_buf escape;
static sigjmp_buf recovery;
static ucontext_t caller, coroutine;
static char coroutine_stack[1 << 16], signal_stack[1 << 16];

NOINLINE int leaf(int n) { return n + sink; }

NOINLINE void on_inner(int number) { sink += leaf(number); }

NOINLINE void on_outer(int number)
{
    raise(SIGUSR2);
    sink += leaf(number);
}

NOINLINE void on_fault(int number) { siglongjmp(recovery, leaf(number) | 1); }

NOINLINE int fault(volatile int *nowhere) { return *nowhere + 1; }

NOINLINE void survive_fault(void)
{
    if (!sigsetjmp(recovery, 1))
        sink += fault(0);
    sink += leaf(2);
}

NOINLINE void descend(int n)
{
    if (n == 0)
        longjmp(escape, 1);
    if (n > 0)
        descend(n - 1);
    sink++;
}

NOINLINE void jump_out(void)
{
    if (!setjmp(escape))
        descend(2);
    sink += leaf(3);
}

NOINLINE void yield(ucontext_t *from, ucontext_t *to)
{
    swapcontext(from, to);
    sink++;
}

NOINLINE void produce(void)
{
    sink += leaf(4);
    yield(&coroutine, &caller);
    sink += leaf(5);
}

NOINLINE void consume(void)
{
    yield(&caller, &coroutine);
    sink += leaf(6);
    yield(&caller, &coroutine);
    sink += leaf(7);
}

int main(void)
{
    sigaltstack(&(stack_t){.ss_sp = signal_stack, .ss_size = sizeof signal_stack}, 0);
    signal(SIGUSR1, on_outer);
    signal(SIGUSR2, on_inner);
    sigaction(SIGSEGV, &(struct sigaction){.sa_handler = on_fault, .sa_flags = SA_ONSTACK}, 0);
    getcontext(&coroutine);
    coroutine.uc_stack = (stack_t){.ss_sp = coroutine_stack, .ss_size = sizeof coroutine_stack};
    coroutine.uc_link = &caller;
    makecontext(&coroutine, produce, 0);

    begin();
    raise(SIGUSR1);
    survive_fault();
    jump_out();
    consume();
    done();
    return 0;
}
