/* Handlers that change memory and registers behind the back of the code that they interrupt. */
#define _GNU_SOURCE
#include <setjmp.h>
#include <signal.h>
#include <ucontext.h>

#include "finish.h"

static sigjmp_buf escape;
static volatile long *volatile watched, *volatile nowhere;

static void on_user(int signal) {
    *watched += 100;
}

static void on_fault(int signal, siginfo_t *info, void *raw) {
    mcontext_t *context = &((ucontext_t *)raw)->uc_mcontext;
    if (*watched > 700)
        siglongjmp(escape, 1);
    context->regs[19] = *watched;
    context->pc += 4;
}

static long sum(int count, int seed) {
    long numbers[count], total = 0;
    for (int i = 0; i < count; i++)
        numbers[i] = seed = seed * 31 % 1009;
    while (count--)
        total += numbers[count];
    return total;
}

int main(void) {
    volatile long local = 0;
    watched = &local;
    signal(SIGUSR1, on_user);
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO}, NULL);
    if (!sigsetjmp(escape, 1)) {
        for (;;) {
            register long loaded __asm__("x19") = 1;
            outcome += sum(200, local + 1);
            raise(SIGUSR1);
            __asm__ volatile("ldr %0, [%1]" : "+r"(loaded) : "r"(nowhere) : "memory");
            outcome += loaded;
        }
    }
    finish(local == 800);
}
