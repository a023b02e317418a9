// Calls work() between two calls of mark(). Given an argument, it first forks a debugger that interrupts a blocked
// system call there, single-steps, and uses a hardware breakpoint and a watchpoint. None of that may change what
// executes, except that the interrupted SVC runs twice.

#define _GNU_SOURCE
#include <asm/ptrace.h>
#include <elf.h>
#include <err.h>
#include <signal.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include <linux/ptrace.h>

// Enabled, for user mode, four bytes; the watchpoint is for stores.
#define BREAKPOINT_CONTROL (1 | 2 << 1 | 0xf << 5)
#define WATCHPOINT_CONTROL (BREAKPOINT_CONTROL | 2 << 3)

__attribute__((visibility("hidden"))) extern const char at_read[], after_steps[], at_breakpoint[], at_watched_store[];

static uint64_t watched;
static pid_t debuggee;

__attribute__((noipa)) static void mark(void)
{
}

__attribute__((noipa)) static void work(long pipe, char *fresh_page)
{
    __asm__ volatile("mov x0, %0\n mov x1, %2\n mov x2, #1\n mov x8, %3\n"
                     "at_read: svc #0\n"
                     "str xzr, [%1]\n"
                     "mrs x9, midr_el1\n"
                     "mov x9, #20\n"
                     "1: subs x9, x9, #1\n b.ne 1b\n"
                     "after_steps: nop\n"
                     "at_breakpoint: nop\n nop\n"
                     "at_watched_store: str w9, [%2]" ::"r"(pipe),
                     "r"(fresh_page), "r"(&watched), "i"(SYS_read)
                     : "x0", "x1", "x2", "x8", "x9", "cc", "memory");
}

static void request(long what, long address, void *data)
{
    if (syscall(SYS_ptrace, what, debuggee, address, data) < 0)
        err(1, "ptrace request %ld", what);
}

static const char *pc_after(long resume)
{
    struct user_pt_regs regs;
    request(resume, 0, NULL);
    if (waitpid(debuggee, NULL, 0) < 0)
        err(1, "waitpid");
    request(PTRACE_GETREGSET, NT_PRSTATUS, &(struct iovec){&regs, sizeof regs});
    return (const char *)regs.pc;
}

static void set_debug_register(int set, const void *address, uint32_t control)
{
    struct user_hwdebug_state state = {.dbg_regs[0] = {.addr = (uintptr_t)address, .ctrl = control}};
    request(PTRACE_SETREGSET, set, &(struct iovec){&state, offsetof(struct user_hwdebug_state, dbg_regs[1])});
}

static void run_to(int set, const void *address, uint32_t control, const char *expected_pc)
{
    set_debug_register(set, address, control);
    if (pc_after(PTRACE_CONT) != expected_pc)
        errx(1, "stopped at the wrong place");
    set_debug_register(set, address, control & ~1);
    pc_after(PTRACE_SINGLESTEP);
}

static void wait_until_blocked_in_read(void)
{
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/syscall", debuggee);
    for (int number = -1; number != SYS_read; usleep(10000)) {
        FILE *file = fopen(path, "r");
        if (!file)
            err(1, "%s", path);
        if (fscanf(file, "%d", &number) != 1)
            number = -1;
        fclose(file);
    }
}

static void debug(int pipe)
{
    wait_until_blocked_in_read();
    request(PTRACE_SEIZE, 0, (void *)PTRACE_O_EXITKILL);
    if (pc_after(PTRACE_INTERRUPT) != at_read || write(pipe, "", 1) != 1)
        errx(1, "cannot restart the read");
    while (pc_after(PTRACE_SINGLESTEP) != after_steps)
        continue;
    run_to(NT_ARM_HW_BREAK, at_breakpoint, BREAKPOINT_CONTROL, at_breakpoint);
    run_to(NT_ARM_HW_WATCH, &watched, WATCHPOINT_CONTROL, at_watched_store);
    request(PTRACE_DETACH, 0, NULL);
}

int main(int argc, char **argv)
{
    int ends[2];
    (void)argv;
    debuggee = getpid();
    if (pipe(ends) < 0)
        err(1, "pipe");
    if (argc == 1 && write(ends[1], "", 1) != 1)
        err(1, "write");
    if (argc > 1 && fork() == 0) {
        debug(ends[1]);
        return 0;
    }

    char *fresh_page = mmap(NULL, 1, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mark();
    work(ends[0], fresh_page);
    mark();

    int status = 0;
    wait(&status);
    return status != 0;
}
