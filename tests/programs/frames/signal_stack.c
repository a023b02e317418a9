/* Takes one signal on a stack of its own, to which nothing but the kernel writes. */
#include <signal.h>
#include <ucontext.h>

static char area[1 << 16];
ucontext_t *volatile context;

__attribute__((noipa)) void done(void) {}

void handler(int number, siginfo_t *info, void *own) { context = own; }

int main(void) {
    sigaltstack(&(stack_t){.ss_sp = area, .ss_size = sizeof area}, 0);
    sigaction(SIGALRM, &(struct sigaction){.sa_sigaction = handler, .sa_flags = SA_SIGINFO | SA_ONSTACK}, 0);
    raise(SIGALRM);
    done();
    return 0;
}
