// Usage: steplog [--skip-emulated] OUT PROGRAM [ARGS...]
//
// Single-steps an AArch64 program's first thread, with ASLR off, and writes to OUT the address of each instruction that
// completes, in hex, one per line. This is the reference for trace, so it uses nothing but ptrace. Exits as a shell
// would report the program.
//
// Linux emulates reads of the CPU's ID registers, so no tracer sees them execute; --skip-emulated leaves them out.

#define _GNU_SOURCE
#include <elf.h>
#include <err.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/personality.h>
#include <sys/ptrace.h>
#include <sys/uio.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <unistd.h>

enum { FAILURE = 125 };

static pid_t child;
static FILE *out;
static bool skip_emulated;

static long request(enum __ptrace_request what, uintptr_t address, void *data)
{
    long result = ptrace(what, child, address, data);
    if (result < 0)
        err(FAILURE, "ptrace request %d", what);
    return result;
}

static void transfer_registers(enum __ptrace_request direction, struct user_regs_struct *regs)
{
    request(direction, NT_PRSTATUS, &(struct iovec){regs, sizeof *regs});
}

static int wait_for_child(void)
{
    int status;
    if (waitpid(child, &status, 0) < 0)
        err(FAILURE, "waitpid");
    return status;
}

// Waking another CPU at each step is slow, most of all on a busy host. So the program shares this one's CPU.
static void share_cpu(void)
{
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(sched_getcpu(), &set);
    sched_setaffinity(0, sizeof set, &set);
    sched_setaffinity(child, sizeof set, &set);
}

static void start(char **argv)
{
    child = fork();
    if (child < 0)
        err(FAILURE, "fork");
    if (child == 0) {
        if (personality(ADDR_NO_RANDOMIZE) >= 0 && ptrace(PTRACE_TRACEME, 0, 0, 0) == 0)
            execvp(argv[0], argv);
        err(FAILURE, "%s", argv[0]);
    }
    if (!WIFSTOPPED(wait_for_child()))
        errx(FAILURE, "the program did not start");
    request(PTRACE_SETOPTIONS, 0, (void *)(PTRACE_O_EXITKILL | PTRACE_O_TRACEEXEC));
}

// An unreadable address gives 0, which is no valid instruction.
static uint32_t instruction_at(uint64_t pc)
{
    uint32_t insn = 0;
    process_vm_readv(child, &(struct iovec){&insn, sizeof insn}, 1, &(struct iovec){(void *)pc, sizeof insn}, 1, 0);
    return insn;
}

static bool is_svc(uint32_t insn)
{
    return (insn & 0xffe0001f) == 0xd4000001;
}

static bool reads_id_register(uint32_t insn)
{
    return (insn & 0xfffff000) == 0xd5380000;
}

// STXR and STLXR of any size, or STXP and STLXP.
static bool is_store_exclusive(uint32_t insn)
{
    return (insn & 0x3fe00000) == 0x08000000 || (insn & 0xbfe00000) == 0x88200000;
}

static void log_instruction(uint64_t pc, uint32_t insn)
{
    if (!(skip_emulated && reads_id_register(insn)))
        fprintf(out, "%lx\n", pc);
}

// Stepping clears the exclusive monitor, so the store would fail for ever. This does what it does when nothing
// interferes. Returns false if the memory is not writable.
static bool store_exclusive(struct user_regs_struct *regs, uint32_t insn)
{
    unsigned sources[] = {insn & 31, insn >> 10 & 31}, base = insn >> 5 & 31, status = insn >> 16 & 31;
    size_t width = 1 << (insn >> 30), count = insn >> 21 & 1 ? 2 : 1;
    char bytes[16] = {0};

    for (size_t i = 0; i < count; i++)
        if (sources[i] != 31)
            memcpy(bytes + i * width, &regs->regs[sources[i]], width);
    struct iovec local = {bytes, count * width};
    struct iovec remote = {(void *)(base == 31 ? regs->sp : regs->regs[base]), local.iov_len};
    if (process_vm_writev(child, &local, 1, &remote, 1, 0) < 0)
        return false;

    if (status != 31)
        regs->regs[status] = 0;
    regs->pc += 4;
    transfer_registers(PTRACE_SETREGSET, regs);
    return true;
}

// Why the program stops tells whether the instruction ran: a fault, a signal and a handler's entry all come before it.
static int step_to_exit(void)
{
    int signal = 0;
    bool stepped = false;

    for (;;) {
        struct user_regs_struct regs;
        transfer_registers(PTRACE_GETREGSET, &regs);
        uint64_t pc = regs.pc;
        uint32_t insn = instruction_at(pc);

        if (!signal && is_store_exclusive(insn)) {
            if (store_exclusive(&regs, insn)) {
                log_instruction(pc, insn);
                continue;
            }
            signal = SIGSEGV;
        }

        // After a system call the next step would trap without running anything. Writing the registers rearms it.
        if (!stepped) {
            transfer_registers(PTRACE_SETREGSET, &regs);
            share_cpu();
        }
        request(PTRACE_SINGLESTEP, 0, (void *)(uintptr_t)signal);
        int status = wait_for_child();
        if (status >> 16 == PTRACE_EVENT_EXEC) {
            request(PTRACE_SINGLESTEP, 0, NULL);
            status = wait_for_child();
        }
        if (!WIFSTOPPED(status)) {
            bool died_of_our_signal = WIFSIGNALED(status) && WTERMSIG(status) == signal;
            if (is_svc(insn) && !died_of_our_signal)
                log_instruction(pc, insn);
            return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
        }

        // Only a group stop has no signal information.
        siginfo_t info;
        signal = 0;
        if (ptrace(PTRACE_GETSIGINFO, child, 0, &info) < 0)
            continue;

        bool trap = info.si_signo == SIGTRAP;
        stepped = trap && info.si_code == TRAP_TRACE;
        bool left_system_call = trap && info.si_code == SI_USER && info.si_pid == 0;
        bool entered_handler = trap && info.si_code == SIGTRAP;
        if (stepped || left_system_call)
            log_instruction(pc, insn);
        else if (!entered_handler)
            signal = info.si_signo;
    }
}

int main(int argc, char **argv)
{
    skip_emulated = argc > 1 && strcmp(argv[1], "--skip-emulated") == 0;
    char **args = argv + 1 + skip_emulated;
    if (argc - skip_emulated < 3)
        errx(FAILURE, "usage: steplog [--skip-emulated] OUT PROGRAM [ARGS...]");

    out = fopen(args[0], "we");
    if (!out)
        err(FAILURE, "%s", args[0]);
    start(args + 1);
    int status = step_to_exit();
    if (ferror(out) || fclose(out) != 0)
        err(FAILURE, "%s", args[0]);
    return status;
}
