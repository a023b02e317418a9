/*
 * Watchpoints. While there are any, each block is one instruction, and QEMU tells us of its accesses to memory. A
 * thread can be stopped only at the end of a block, which is then just after the access.
 */
#include <string.h>

#include "qemu.h"

#include "plugin.h"

/* The addresses at which loads or stores are watched. layout.rs describes it, at WATCHED_LOADS. */
struct table {
    uint64_t count;
    struct {
        uint64_t start, end;
    } ranges[MOST_WATCHED];
};

/*
 * How far a thread has got with an exclusive pair whose load has stopped it. A stop clears the exclusive monitor, so
 * the store fails. If the load stopped again when it is retried, the pair would never get through.
 */
enum retry { RETRY_NONE, RETRY_AFTER_STORE, RETRY_DUE, RETRY_RUNNING };

static __thread struct {
    enum retry retry;
    uint64_t retried_address;
    /* The operands of the memory copy or memory set whose prologue has run. */
    uint64_t destination, source, length;
} self;

static bool overlaps(const struct table *table, uint64_t start, uint64_t end) {
    size_t low = 0, high = table->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (table->ranges[middle].end <= start)
            low = middle + 1;
        else
            high = middle;
    }
    return low < table->count && table->ranges[low].start < end;
}

/* Reports an access and stops the thread after its instruction, if that memory is watched. Returns whether it is. */
static bool check(uint32_t kind, uint64_t pointer, uint64_t length) {
    const struct table *table = (const void *)&shared[kind == ACCESS_LOAD ? WATCHED_LOADS : WATCHED_STORES];
    uint64_t address = untagged(pointer);
    if (length == 0 || !overlaps(table, address, address + length))
        return false;
    report_access(kind, address, length);
    stop_self();
    return true;
}

/* The accesses that QEMU tells us of. */

static uint64_t size_of(access_info access) {
    return 1u << qemu_plugin_mem_size_shift(access);
}

static void on_access(unsigned cpu, access_info access, uint64_t address, void *unused) {
    check(qemu_plugin_mem_is_store(access) ? ACCESS_STORE : ACCESS_LOAD, address, size_of(access));
}

/* Some versions of QEMU report an atomic update as a store alone. */
static void on_atomic_access(unsigned cpu, access_info access, uint64_t address, void *unused) {
    check(ACCESS_LOAD, address, size_of(access));
    on_access(cpu, access, address, NULL);
}

static void before_exclusive_load(unsigned cpu, void *unused) {
    self.retry = self.retry == RETRY_DUE ? RETRY_RUNNING : RETRY_NONE;
}

static void on_exclusive_load(unsigned cpu, access_info access, uint64_t address, void *unused) {
    /* A pair of registers may be loaded in two parts. */
    if (self.retry == RETRY_RUNNING && address / 16 == self.retried_address / 16)
        return;
    if (check(ACCESS_LOAD, address, size_of(access))) {
        self.retry = RETRY_AFTER_STORE;
        self.retried_address = address;
    }
}

static void before_exclusive_store(unsigned cpu, void *unused) {
    self.retry = self.retry == RETRY_AFTER_STORE ? RETRY_DUE : RETRY_NONE;
}

/* QEMU makes this store with a load and a comparison. */
static void on_exclusive_store(unsigned cpu, access_info access, uint64_t address, void *unused) {
    if (qemu_plugin_mem_is_store(access))
        check(ACCESS_STORE, address, size_of(access));
}

/* The A64 instructions whose accesses QEMU does not tell us of. Each callback is given the opcode. */

static void before_zeroing(unsigned cpu, void *data) {
    uint32_t opcode = (uintptr_t)data;
    uint64_t size = shared[ZEROED_BYTES];
    check(ACCESS_STORE, cpu_register(opcode) & -size, size);
}

/* The three instructions of a memory copy or memory set count as one, since the second can be cut short by a stop. */
static void before_memory_operation(unsigned cpu, void *data) {
    enum { PROLOGUE = 0, EPILOGUE = 2, SET = 3 };
    uint32_t opcode = (uintptr_t)data;
    bool is_set = (opcode >> 22 & 3) == SET;
    uint32_t stage = opcode >> (is_set ? 14 : 22) & 3;
    if (stage == PROLOGUE) {
        self.destination = cpu_register(opcode);
        self.source = cpu_register(opcode >> 16);
        self.length = untagged(cpu_register(opcode >> 5));
    } else if (stage == EPILOGUE) {
        check(ACCESS_STORE, self.destination, self.length);
        check(ACCESS_LOAD, self.source, is_set ? 0 : self.length);
        self.length = 0;
    }
}

/* These three report all that an SVE store could reach, with any predicate and vector length. */

enum { FOUR_VECTORS = 4 * 256 };

static void before_sve_indexed_store(unsigned cpu, void *data) {
    uint32_t opcode = (uintptr_t)data;
    uint64_t offset = cpu_register(opcode >> 16) << (opcode >> 23 & 3);
    check(ACCESS_POSSIBLE_STORE, cpu_register(opcode >> 5) + offset, FOUR_VECTORS);
}

static void before_sve_offset_store(unsigned cpu, void *data) {
    enum { FURTHEST_OFFSET = 8 * FOUR_VECTORS };
    uint32_t opcode = (uintptr_t)data;
    check(ACCESS_POSSIBLE_STORE, cpu_register(opcode >> 5) - FURTHEST_OFFSET, 2 * FURTHEST_OFFSET);
}

static void before_sve_scatter_store(unsigned cpu, void *unused) {
    check(ACCESS_POSSIBLE_STORE, 0, untagged(UINT64_MAX));
}

static bool is(uint32_t opcode, uint32_t mask, uint32_t bits) {
    return (opcode & mask) == bits;
}

/* Returns what an SVE load or store needs before it, if anything. Which of them QEMU reports depends on its version. */
static on_execute *sve_callback(uint32_t opcode) {
    bool is_whole_register = is(opcode, 0xffc0a000, 0x85800000) || is(opcode, 0xffc0a000, 0xe5800000);
    if (is_whole_register)
        return NULL;
    shared[HAS_HIDDEN_ACCESSES] = true;
    if (!is(opcode, 0xfe000000, 0xe4000000))
        return NULL;
    if (is(opcode, 0xc000, 0x4000))
        return INTERFACE == 1 ? before_sve_indexed_store : NULL;
    if (is(opcode, 0xe000, 0xe000))
        return INTERFACE == 1 ? before_sve_offset_store : NULL;
    return before_sve_scatter_store;
}

void watch_instrument_a64(struct instruction *instruction, uint32_t opcode) {
    enum { DC_ZVA = 0xd50b7420, DC_GZVA = 0xd50b7480, LOAD = 1 << 22 };
    bool is_compare_and_swap = is(opcode, 0x3fa00000, 0x08a00000) || is(opcode, 0xbfa00000, 0x08200000);
    bool is_exclusive = is(opcode, 0x3f800000, 0x08000000);
    on_memory *after = on_access;
    on_execute *before = NULL;
    if (is_compare_and_swap || is(opcode, 0x3f200c00, 0x38200000)) {
        after = on_atomic_access;
    } else if (is_exclusive && opcode & LOAD) {
        before = before_exclusive_load;
        after = on_exclusive_load;
    } else if (is_exclusive) {
        before = before_exclusive_store;
        after = on_exclusive_store;
    } else if (is(opcode, ~31u, DC_ZVA) || is(opcode, ~31u, DC_GZVA)) {
        before = before_zeroing;
    } else if (is(opcode, 0xfb200c00, 0x19000400)) {
        before = before_memory_operation;
        after = NULL;
    } else if (is(opcode, 0x9e000000, 0x84000000)) {
        before = sve_callback(opcode);
    }
    if (before)
        qemu_plugin_register_vcpu_insn_exec_cb(instruction, before, READS_NO_REGISTERS, (void *)(uintptr_t)opcode);
    if (after)
        qemu_plugin_register_vcpu_mem_cb(instruction, after, READS_NO_REGISTERS, LOADS_AND_STORES, NULL);
}

void watch_instrument_aarch32(struct instruction *instruction) {
    qemu_plugin_register_vcpu_mem_cb(instruction, on_access, READS_NO_REGISTERS, LOADS_AND_STORES, NULL);
}

void watch_attend(void) {
    if (shared[CPU_SEARCH] == SEARCH_WANTED)
        shared[CPU_SEARCH] = cpu_find() ? SEARCH_SUCCEEDED : 0;
    if (shared[WATCHING] != cpu_has_short_blocks()) {
        cpu_set_short_blocks(shared[WATCHING]);
        memset(&self, 0, sizeof self);
    }
}
