/* Runs a few instructions at a time on given registers. A signal's context is how it both sets and reads them all. */
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

enum { CODE = 0x10000000, CODE_SIZE = 0x4000, PC = CODE + 0x2000, DATA = 0x20000000, DATA_WORDS = 512 };

struct state {
    /* The signal that followed the instructions. */
    uint64_t signal;
    uint64_t x[32], pc, nzcv, checksum;
    uint64_t v[64], fpcr, fpsr, pstate;
    uint32_t code[6];
};

static uint64_t *const data = (uint64_t *)DATA;
static FILE *in, *out;

static void on_signal(int signal, siginfo_t *info, void *raw) {
    static int has_begun;
    mcontext_t *context = &((ucontext_t *)raw)->uc_mcontext;
    struct fpsimd_context *vectors = (struct fpsimd_context *)context->__reserved;
    struct state state = {.signal = signal, .pc = context->pc, .nzcv = context->pstate >> 28 & 15};
    for (uint64_t i = 0; i < DATA_WORDS; i++) {
        state.checksum = (state.checksum + data[i]) * 0x100000001b3;
        data[i] = (i + 1) * 0x9e3779b97f4a7c15;
    }
    memcpy(state.x, context->regs, 31 * 8);
    state.x[31] = context->sp;
    memcpy(state.v, vectors->vregs, sizeof state.v);
    state.fpcr = vectors->fpcr;
    state.fpsr = vectors->fpsr;
    state.pstate = context->pstate & 0x0fffffff;
    if (has_begun++)
        fwrite(&state, sizeof state, 1, out);
    if (fread(&state, sizeof state, 1, in) != 1)
        exit(0);

    memcpy((void *)PC, state.code, sizeof state.code);
    __builtin___clear_cache((char *)PC, (char *)PC + sizeof state.code);
    memcpy(context->regs, state.x, 31 * 8);
    context->sp = state.x[31];
    context->pc = PC;
    context->pstate = state.nzcv << 28 | state.pstate;
    memcpy(vectors->vregs, state.v, sizeof state.v);
    vectors->fpcr = state.fpcr;
    vectors->fpsr = state.fpsr;
    /* End the list of records here, or the one for SVE would overwrite the vectors. */
    memset(vectors + 1, 0, sizeof(struct _aarch64_ctx));
}

int main(int argc, char **argv) {
    static char stack[1 << 18];
    in = fopen(argv[1], "r");
    out = fopen(argv[2], "w");
    /* Zero is an undefined instruction. */
    mmap((void *)CODE, CODE_SIZE, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mmap(data, DATA_WORDS * 8, PROT_READ | PROT_WRITE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, NULL);
    struct sigaction action = {.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    for (const int *signal = (const int[]){SIGILL, SIGSEGV, SIGBUS, SIGTRAP, 0}; *signal; signal++)
        sigaction(*signal, &action, NULL);
    __builtin_trap();
}
