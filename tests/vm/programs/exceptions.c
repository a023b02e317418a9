// Enters the kernel in each way that a program can without a debugger, and survives. Every run executes the same
// instructions. The labels mark the addresses that the exceptions must report.

#define _GNU_SOURCE
#include <signal.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <ucontext.h>
#include <unistd.h>

#define WILD_ADDRESS 0xdead0000
#define PAGE_SIZE 4096

static volatile int signals;

static void count(int signal)
{
    (void)signal;
    signals++;
}

static void skip_fault(int signal, siginfo_t *info, void *context)
{
    mcontext_t *saved = &((ucontext_t *)context)->uc_mcontext;
    (void)info;
    saved->pc = saved->pc == WILD_ADDRESS ? saved->regs[30] : saved->pc + 4;
    count(signal);
}

// Blocking the signal first makes it arrive inside the system call, however slowly the program runs.
static void sleep_until_alarm(void)
{
    sigset_t alarm, before;
    sigemptyset(&alarm);
    sigaddset(&alarm, SIGALRM);
    sigprocmask(SIG_BLOCK, &alarm, &before);
    setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 100000}, NULL);
    sigsuspend(&before);
}

int main(void)
{
    struct sigaction on_fault = {.sa_sigaction = skip_fault, .sa_flags = SA_SIGINFO};
    sigaction(SIGSEGV, &on_fault, NULL);
    sigaction(SIGILL, &on_fault, NULL);
    sigaction(SIGTRAP, &on_fault, NULL);
    signal(SIGUSR1, count);
    signal(SIGALRM, count);

    char *fresh = mmap(NULL, PAGE_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    __asm__ volatile("mov x8, %0\n svc #0\n after_system_call:" ::"i"(SYS_getpid) : "x0", "x8");
    __asm__ volatile("at_page_fault: str xzr, [%0]" ::"r"(fresh) : "memory");
    __asm__ volatile("at_bad_store: str xzr, [%0]" ::"r"(0L) : "memory");
    __asm__ volatile("at_undefined: udf #0");
    __asm__ volatile("at_emulated: mrs x9, midr_el1" ::: "x9");
    __asm__ volatile("at_brk: brk #0");
    ((void (*)(void))WILD_ADDRESS)();
    raise(SIGUSR1);
    raise(SIGWINCH); // Ignored by default.
    sleep_until_alarm();

    return signals == 6 ? 0 : 1;
}
