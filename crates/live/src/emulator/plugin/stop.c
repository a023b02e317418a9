/*
 * Stops a thread on request. QEMU's stub cannot: it reads packets only when a thread has a signal to report.
 *
 * Any real signal might be blocked, ignored or handled by the program. So we call QEMU's host signal handler ourselves
 * with SIGSTOP, which the kernel would never hand it. QEMU queues that for the guest, and the stub reports it.
 */
#include <signal.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#include "plugin.h"

/* The C library keeps this signal for cancellation, so QEMU can neither block it nor give it to the guest. */
enum { PRIVATE_SIGNAL = 32, KERNEL_SIGSET_SIZE = 8 };

typedef void handler(int, siginfo_t *, void *);
static handler *qemu_handler;

static void queue_stop(int signal, siginfo_t *cause, void *context) {
    siginfo_t info = {.si_signo = SIGSTOP, .si_code = SI_USER};
    qemu_handler(SIGSTOP, &info, context);
}

/* Linux ignores SIGSTOP in a mask. QEMU obeys it in that of a handler or of a wait, which then could not be stopped. */
static int add_unless_sigstop(sigset_t *set, int signal) {
    return signal == SIGSTOP ? 0 : sigaddset(set, signal);
}

/*
 * The remote protocol has no number for SIGSTKFLT. QEMU's stub reports it as the unknown signal, and crashes when it is
 * told to deliver that. So this patches the stub's table of signals to map the unknown signal back to SIGSTKFLT.
 */
static void let_stub_deliver_sigstkflt(void) {
    enum { GDB_SIGNAL_UNKNOWN = 143, ARM_SIGSTKFLT = 16 };
    static const int FIRST_ENTRIES[] = {0, 1, 2, 3, 4, 5, 6, -1, 8, 9, 7, 11, 31, 13, 14, 15};
    const int *table = find_constant(FIRST_ENTRIES, sizeof FIRST_ENTRIES);
    if (table && table[GDB_SIGNAL_UNKNOWN] == -1)
        patch_word(&table[GDB_SIGNAL_UNKNOWN], &(int){ARM_SIGSTKFLT}, sizeof(int));
}

void stop_prepare(void) {
    rebind("sigaddset", add_unless_sigstop);
    let_stub_deliver_sigstkflt();

    /* sigaction() refuses the private signal. The kernel's structure is copied for its flags and its restorer. */
    struct {
        handler *handler;
        unsigned long rest[4];
    } action;
    syscall(SYS_rt_sigaction, SIGSEGV, NULL, &action, KERNEL_SIGSET_SIZE);
    qemu_handler = action.handler;
    action.handler = queue_stop;
    syscall(SYS_rt_sigaction, PRIVATE_SIGNAL, &action, NULL, KERNEL_SIGSET_SIZE);
}

void stop_self(void) {
    ucontext_t unused = {0};
    queue_stop(0, NULL, &unused);
}

void stop_other(pid_t id) {
    syscall(SYS_tgkill, getpid(), id, PRIVATE_SIGNAL);
}
