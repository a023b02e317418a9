/* What is different for a 32-bit program: its system calls, and having two instruction sets. */
#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "qemu.h"

#include "plugin.h"

int64_t aarch32_system_call(int64_t number) {
    switch (number) {
    case PARK: return PARK;
    case ARM_NR_EXIT: return NR_EXIT;
    /* fork and vfork have no flags, so they must not be mistaken for a clone that has. */
    case ARM_NR_FORK: case ARM_NR_VFORK: return NR_FORK;
    case ARM_NR_EXECVE: return NR_EXECVE;
    case ARM_NR_BRK: return NR_BRK;
    case ARM_NR_MUNMAP: return NR_MUNMAP;
    case ARM_NR_SIGRETURN: case ARM_NR_RT_SIGRETURN: return NR_RT_SIGRETURN;
    case ARM_NR_CLONE: return NR_CLONE;
    case ARM_NR_MPROTECT: return NR_MPROTECT;
    case ARM_NR__NEWSELECT: case ARM_NR_PSELECT6: case ARM_NR_PSELECT6_TIME64: return NR_PSELECT6;
    case ARM_NR_SCHED_YIELD: return NR_SCHED_YIELD;
    case ARM_NR_NANOSLEEP: return NR_NANOSLEEP;
    case ARM_NR_MREMAP: return NR_MREMAP;
    case ARM_NR_MADVISE: return NR_MADVISE;
    case ARM_NR_POLL: case ARM_NR_PPOLL: case ARM_NR_PPOLL_TIME64: return NR_PPOLL;
    case ARM_NR_MMAP2: return NR_MMAP;
    case ARM_NR_FUTEX: case ARM_NR_FUTEX_TIME64: return NR_FUTEX;
    case ARM_NR_EXIT_GROUP: return NR_EXIT_GROUP;
    case ARM_NR_EPOLL_WAIT: case ARM_NR_EPOLL_PWAIT: return NR_EPOLL_PWAIT;
    case ARM_NR_CLOCK_NANOSLEEP: case ARM_NR_CLOCK_NANOSLEEP_TIME64: return NR_CLOCK_NANOSLEEP;
    case ARM_NR_EXECVEAT: return NR_EXECVEAT;
    default: return NR_OTHER;
    }
}

static int compare(const void *a, const void *b) {
    return memcmp(a, b, sizeof(uint64_t));
}

/* Returns whether this is the first time that `address` has held this first word. */
static bool is_new(uint64_t address, const uint16_t *code) {
    static void *seen;
    uint64_t *key = malloc(sizeof *key);
    if (!key)
        abort();
    *key = address << 32 | (uint32_t)code[1] << 16 | code[0];
    uint64_t **found = tsearch(key, &seen, compare);
    if (!found || *found == key)
        return true;
    free(key);
    return false;
}

/* QEMU does not tell plugins the instruction set, but the lengths of the instructions mostly give it away. */
uint32_t aarch32_isa(const struct block *block, const uint16_t *code) {
    enum { FIRST_WIDE = 0xe800, PAGE = 4096 };
    uint64_t start = qemu_plugin_tb_vaddr(block);
    size_t count = qemu_plugin_tb_n_insns(block);
    struct instruction *last = qemu_plugin_tb_get_insn(block, count - 1);
    uint64_t last_address = qemu_plugin_insn_vaddr(last);
    if (start % 4 != 0 || last_address != start + 4 * (count - 1) || qemu_plugin_insn_size(last) == 2)
        return ISA_T32;

    /* At the end of a page, QEMU peeks at the next T32 instruction and counts it as part of this one. */
    size_t certain_count = count - ((last_address + 4) % PAGE == 0);
    for (size_t i = 0; i < certain_count; i++)
        if (code[2 * i] < FIRST_WIDE)
            return ISA_A32;

    /* The stop comes before the block runs. etmdb reads the state there, and remembers it. */
    if (is_new(start, code))
        stop_self();
    return ISA_UNSURE;
}
