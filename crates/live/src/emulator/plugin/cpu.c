/*
 * Reaches into QEMU's own structure for a thread's CPU, for two things that watchpoints need and that the plugin
 * interface lacks: blocks of one instruction, and the general registers.
 *
 * The structure's layout differs between versions and hosts, so the fields are found by what they hold.
 */
#include <pthread.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "plugin.h"

/* The registers are no further than this into the structure. In QEMU 11 they are just beyond 16 KiB. */
enum { SEARCHED_BYTES = 1 << 16 };

/*
 * The bits that we add to QEMU's flags for translation: the most instructions in a block, and the number of a cluster
 * of CPUs. QEMU keeps each cluster's blocks apart, so none has to be thrown away when the bits change.
 */
enum { ONE_INSTRUCTION = 1, OWN_CLUSTER = 1 << 24, SHORT_BLOCKS = ONE_INSTRUCTION | OWN_CLUSTER };

static bool is_found;
/* Where each thread has its pointer to the structure, counted from pthread_self(). */
static uintptr_t pointer_offset;
/* Where the structure has the flags for translation, and the registers of CPU_SAMPLE. */
static size_t flags_offset, sample_offset;

/*
 * Returns whether a word is the flags for translation. Before it is the CPU's cluster, of which there is none. After it
 * are "halted", in old versions a boolean, and the pending exception, of which there is none in the stub.
 */
static bool is_flags(const int32_t *word) {
    bool has_no_exception = word[2] == -1 || ((uint32_t)word[2] <= 1 && word[3] == -1);
    return word[-1] == -1 && (word[0] & (0xff000000 | ONE_INSTRUCTION)) == 0 && word[1] == 0 && has_no_exception;
}

/* Takes the offsets from what `candidate` points to, if that has the sample and just one flags word before it. */
static bool examine(void *candidate) {
    static int32_t words[SEARCHED_BYTES / 4];
    struct iovec local = {words, sizeof words}, remote = {candidate, sizeof words};
    ssize_t length = process_vm_readv(syscall(SYS_gettid), &local, 1, &remote, 1, 0);
    const int32_t *sample = length > 0 ? memmem(words, length, (const void *)&shared[CPU_SAMPLE], 16) : NULL;
    const int32_t *flags = NULL;
    for (const int32_t *word = words + 1; sample && word < sample; word++) {
        if (!is_flags(word))
            continue;
        if (flags)
            return false;
        flags = word;
    }
    if (!flags)
        return false;
    flags_offset = (const char *)flags - (const char *)words;
    sample_offset = (const char *)sample - (const char *)words;
    return true;
}

bool cpu_find(void) {
    size_t size;
    void **variables = thread_variables(&size), *nearest = NULL;
    /* A pointer to something that lies just before the structure passes too, so the highest is taken. */
    for (size_t i = 0; i < size / sizeof *variables; i++) {
        if ((uintptr_t)variables[i] > (uintptr_t)nearest && examine(variables[i])) {
            nearest = variables[i];
            pointer_offset = (uintptr_t)&variables[i] - (uintptr_t)pthread_self();
        }
    }
    return is_found = nearest;
}

static void *field(size_t offset) {
    return *(char **)((uintptr_t)pthread_self() + pointer_offset) + offset;
}

bool cpu_has_short_blocks(void) {
    return is_found && *(uint32_t *)field(flags_offset) & OWN_CLUSTER;
}

void cpu_set_short_blocks(bool on) {
    if (on != cpu_has_short_blocks())
        *(uint32_t *)field(flags_offset) ^= SHORT_BLOCKS;
}

uint64_t cpu_register(unsigned number) {
    /* The sample starts with sp, which follows x30. */
    const uint64_t *sp = field(sample_offset);
    return sp[(int)(number % 32) - 31];
}
