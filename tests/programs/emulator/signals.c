/* Handles a raised signal, faults in the middle of a block and of a one-block loop, and an undefined instruction. */
#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>

#ifdef __arm__
#define PC arm_pc
#define STORE_UNTIL_END "1: str %1, [%0]\n add %0, %0, #1024\n cmp %0, %1\n bne 1b"
#ifdef __thumb__
#define UNDEFINED "udf.w #1"
#else
#define UNDEFINED "udf #1"
#endif
#else
#define PC pc
#define STORE_UNTIL_END "1: str xzr, [%0]\n add %0, %0, 1024\n cmp %0, %1\n b.ne 1b"
#define UNDEFINED "udf 0"
#endif

enum { PAGE = 4096 };

static char *pages;
static volatile int handled;

static void on_signal(int signal, siginfo_t *info, void *context) {
    handled++;
    if (signal == SIGSEGV)
        mprotect(info->si_addr, PAGE, PROT_READ | PROT_WRITE);
    if (signal == SIGILL)
        ((ucontext_t *)context)->uc_mcontext.PC += 4;
}

int main(void) {
    struct sigaction action = {.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO};
    sigfillset(&action.sa_mask);
    sigaction(SIGUSR1, &action, 0);
    sigaction(SIGSEGV, &action, 0);
    sigaction(SIGILL, &action, 0);
    raise(SIGUSR1);

    pages = mmap(0, 4 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    *(volatile char *)pages = 1;
    /* The loop's first instruction faults, and is also where its branch goes. */
    char *next = pages;
    __asm__ volatile(STORE_UNTIL_END : "+&r"(next) : "r"(pages + 4 * PAGE) : "cc", "memory");
    __asm__ volatile("nop\n" UNDEFINED);
    return handled != 6;
}
