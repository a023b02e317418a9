/* The QEMU plugin: tells etmdb, through a ring in shared memory, which code the program runs. */
#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "qemu.h"

#include "plugin.h"

EXPORTED int qemu_plugin_version = INTERFACE;

_Atomic uint32_t *shared;
bool forked;
uintptr_t guest_base;
pid_t etmdb;

static bool is_32_bit;
static uint32_t next_block;

/* The ring. Only the thread that has the turn writes to it. */

static uint32_t head;
/* How far `head` may go, as of the last look at TAIL. */
static uint32_t limit;

static __attribute__((noinline)) void wait_for_room(uint32_t words) {
    while ((limit = shared[TAIL] + RING_WORDS) - head < words)
        usleep(100);
}

static inline void reserve(uint32_t words) {
    if (__builtin_expect(limit - head < words, false))
        wait_for_room(words);
}

static inline void put(uint32_t word) {
    atomic_store_explicit(&shared[RING + head++ % RING_WORDS], word, memory_order_relaxed);
}

static void put64(uint64_t value) {
    put(value);
    put(value >> 32);
}

static inline void publish(void) {
    atomic_store_explicit(&shared[HEAD], head, memory_order_release);
}

/* Sleeps until etmdb has dealt with every event. */
static void wait_for_etmdb(void) {
    shared[WAITING] = true;
    syscall(SYS_futex, &shared[FROM_STUB_COUNT], FUTEX_WAKE, 1);
    for (uint32_t tail; (tail = shared[TAIL]) != head;)
        syscall(SYS_futex, &shared[TAIL], FUTEX_WAIT, tail, NULL);
    shared[WAITING] = false;
}

void announce_thread(pid_t id) {
    static pid_t last;
    if (id == last)
        return;
    last = id;
    reserve(2);
    put(THREAD);
    put(id);
    publish();
}

void report_access(uint32_t kind, uint64_t address, uint64_t length) {
    reserve(6);
    put(ACCESS);
    put(kind);
    put64(address);
    put64(length);
    publish();
}

/* Blocks. */

/* Puts one word in the ring, if etmdb is recording. */
static void record(unsigned cpu, void *word) {
    if (atomic_load_explicit(&shared[RECORDING], memory_order_relaxed)) {
        reserve(1);
        put((uintptr_t)word);
        publish();
    }
}

static void on_enter(unsigned cpu, void *number) {
    if (__builtin_expect(atomic_load_explicit(&attention, memory_order_relaxed), false))
        turn_attend();
    record(cpu, number);
}

/* Sends etmdb the code of a new block, and asks QEMU for a callback at its start and at its last instruction. */
static void on_translate(CALLBACK_PARAMETERS(struct block *block)) {
    if (forked)
        return;
    uint64_t address = qemu_plugin_tb_vaddr(block);
    size_t count = qemu_plugin_tb_n_insns(block);
    /* A misaligned pc gets a block that holds nothing but the fault. */
    if (count == 0 || (address % 4 != 0 && (!is_32_bit || qemu_plugin_insn_size(qemu_plugin_tb_get_insn(block, 0)) == 0)))
        return;
    if (is_32_bit && address >= HELPER_PAGE) {
        qemu_plugin_register_vcpu_tb_exec_cb(block, record, READS_NO_REGISTERS, (void *)(uintptr_t)HELPER);
        return;
    }

    /* qemu_plugin_insn_data would give the code too, but its signature differs between versions. */
    const uint16_t *code = qemu_plugin_insn_haddr(qemu_plugin_tb_get_insn(block, 0));
    guest_base = (uintptr_t)code - address;
    struct instruction *last = qemu_plugin_tb_get_insn(block, count - 1);
    size_t halfwords = (qemu_plugin_insn_vaddr(last) + (is_32_bit ? qemu_plugin_insn_size(last) : 4) - address) / 2;
    reserve(7 + halfwords);
    put(TRANSLATE);
    put(next_block);
    put64(address);
    put(is_32_bit ? aarch32_isa(block, code) : ISA_A64);
    put(count);
    put(halfwords);
    for (size_t i = 0; i < halfwords; i++)
        put(code[i]);
    publish();

    if (!is_32_bit)
        ending_note_block(address + 4 * (count - 1), (const uint32_t *)code + count - 1);

    /* LAST tells a fault inside a block from a branch back into it. */
    qemu_plugin_register_vcpu_tb_exec_cb(block, on_enter, READS_NO_REGISTERS, (void *)(uintptr_t)next_block++);
    qemu_plugin_register_vcpu_insn_exec_cb(last, record, READS_NO_REGISTERS, (void *)(uintptr_t)LAST);

    if (cpu_has_short_blocks()) {
        if (is_32_bit)
            watch_instrument_aarch32(last);
        else
            watch_instrument_a64(last, *(const uint32_t *)code);
    }
}

static void on_flush(CALLBACK_PARAMETERS()) {
    next_block = 0;
}

/* System calls. */

/* The arguments of this thread's current system call. */
static __thread uint64_t arguments[6];
/* What etmdb needs of that call. */
static __thread struct plan plan;

static bool is_exec(int64_t number) {
    return number == NR_EXECVE || number == NR_EXECVEAT;
}

static enum call_kind kind_of_call(int64_t number, uint64_t first_argument) {
    switch (number) {
    case PARK:
    case NR_EPOLL_PWAIT:
    case NR_PSELECT6:
    case NR_PPOLL:
    case NR_FUTEX:
    case NR_NANOSLEEP:
    case NR_CLOCK_NANOSLEEP:
    case NR_SCHED_YIELD:
        return CALL_WAITS;
    case NR_CLONE:
        return (first_argument & (CLONE_VM | CLONE_VFORK)) == CLONE_VM ? CALL_SPAWNS : CALL_ALONE;
    /* These calls change the mappings, the pc or the list of threads, which must not happen during a stop. */
    case NR_FORK:
    case NR_MMAP:
    case NR_MUNMAP:
    case NR_MREMAP:
    case NR_MPROTECT:
    case NR_MADVISE:
    case NR_BRK:
    case NR_SHMAT:
    case NR_SHMDT:
    case NR_RT_SIGRETURN:
    case NR_EXIT:
    case NR_EXIT_GROUP:
    case NR_EXECVE:
    case NR_EXECVEAT:
        return CALL_ALONE;
    default:
        return CALL_BRIEF;
    }
}

static void put_call(int64_t number) {
    put64(number);
    for (size_t i = 0; i < 6; i++)
        put64(arguments[i]);
}

static void report_call(int64_t number) {
    bool is_known = plan_find(number, arguments, &plan);
    bool waits = !is_known || plan.stops & STOPS_AT_ENTRY;
    reserve(18);
    put(CALL);
    put(waits);
    put64(guest_base);
    put_call(number);
    publish();
    if (waits)
        wait_for_etmdb();
    if (!is_known)
        plan_learn(number, arguments, &plan);
}

static void report_exit(bool is_group) {
    reserve(2);
    put(EXITING);
    put(is_group);
    publish();
    /* etmdb reads the names of the threads, which are about to be gone. */
    if (shared[RECORDING])
        wait_for_etmdb();
}

static void on_system_call(CALLBACK_PARAMETERS(unsigned cpu, int64_t number, uint64_t x0, uint64_t x1, uint64_t x2,
                                               uint64_t x3, uint64_t x4, uint64_t x5, uint64_t x6, uint64_t x7)) {
    if (forked)
        return;
    memcpy(arguments, (uint64_t[]){x0, x1, x2, x3, x4, x5}, sizeof arguments);
    if (is_32_bit) {
        number = aarch32_system_call(number);
        for (size_t i = 0; i < 6; i++)
            arguments[i] = (uint32_t)arguments[i];
        /* The call is mmap2, whose offset is in pages. */
        arguments[5] <<= number == NR_MMAP ? 12 : 0;
    }
    if (is_exec(number))
        shared[EXECUTED] = true;
    if (!is_32_bit && number != PARK)
        report_call(number);
    if (number == NR_RT_SIGACTION && x1)
        ending_note_action(x0, x1);
    if (number == NR_EXIT || number == NR_EXIT_GROUP)
        report_exit(number == NR_EXIT_GROUP);
    turn_call(kind_of_call(number, x0));
}

static void report_unmap(uint64_t address, uint64_t length) {
    reserve(5);
    put(UNMAP);
    put64(address);
    put64(length);
    publish();
}

static void report_protection(uint64_t address, uint64_t length, uint32_t protection) {
    reserve(6);
    put(PROTECT);
    put64(address);
    put64(length);
    put(protection);
    publish();
}

static void report_mremap(uint64_t address) {
    reserve(9);
    put(REMAP);
    put64(arguments[0]);
    put64(arguments[1]);
    put64(address);
    put64(arguments[2]);
    publish();
}

static void report_break(uint64_t address) {
    reserve(3);
    put(BREAK);
    put64(address);
    publish();
}

/* Reports MADV_DONTDUMP, which QEMU does not pass on. A call that fails at a hole has still marked the rest. */
static void report_advice(void) {
    enum { PAGE = 4096 };
    if ((uint32_t)arguments[2] != MADV_DONTDUMP || arguments[0] % PAGE != 0)
        return;
    reserve(5);
    put(DONT_DUMP);
    put64(untagged(arguments[0]));
    put64(arguments[1]);
    publish();
}

static void report_mmap(uint64_t address) {
    uint64_t length = arguments[1], flags = arguments[3];
    bool executable = arguments[2] & PROT_EXEC;
    if (flags & MAP_ANONYMOUS) {
        report_unmap(address, length);
        return;
    }
    reserve(9);
    put(MAP);
    put64(address);
    put64(length);
    put64(arguments[5]);
    put(arguments[4]);
    put(executable);
    publish();
    /* etmdb reads the file through the descriptor, which the program is about to close. */
    if (is_32_bit)
        wait_for_etmdb();
}

static void put_copy(uint64_t address, uint64_t length) {
    static uint32_t words[LONGEST_COPY / 4];
    size_t copied = read_guest(address, words, length);
    if (copied == 0)
        return;
    reserve(3 + (copied + 3) / 4);
    put64(address);
    put(copied);
    for (size_t i = 0; i < (copied + 3) / 4; i++)
        put(words[i]);
}

/* Reports what a call has left in registers and memory, which the trace cannot show. */
static void report_return(int64_t number, int64_t result, bool failed) {
    bool waits = plan.stops & STOPS_AT_RETURN || result == -EFAULT || shared[WATCHING];
    reserve(17);
    put(RETURN);
    put_call(number);
    put64(result);
    for (const struct buffer *buffer = plan.buffers; buffer < plan.buffers + plan.count; buffer++) {
        uint64_t length = buffer_length(buffer, arguments, failed ? 0 : result);
        if (length > LONGEST_COPY)
            waits = true;
        else
            put_copy(untagged(arguments[buffer->pointer]), length);
    }
    reserve(3);
    put64(0);
    put(waits);
    publish();
    if (waits)
        wait_for_etmdb();
    if (shared[WATCHING] && shared[CALL_HAS_HIT])
        stop_self();
}

/* Tells etmdb what a call that has succeeded has done to the address space. */
static void report_mappings(int64_t number, uint64_t result) {
    switch (number) {
    case NR_MMAP:
        report_mmap(result);
        report_protection(result, arguments[1], arguments[2]);
        break;
    case NR_MPROTECT:
        report_protection(arguments[0], arguments[1], arguments[2]);
        break;
    case NR_MUNMAP:
        report_unmap(arguments[0], arguments[1]);
        break;
    case NR_MREMAP:
        report_mremap(result);
        break;
    case NR_BRK:
        report_break(result);
        break;
    }
}

static void on_system_return(CALLBACK_PARAMETERS(unsigned cpu, int64_t number, int64_t result)) {
    if (forked)
        return;
    number = is_32_bit ? aarch32_system_call(number) : number;
    bool failed = result < 0 && result >= -4095;
    bool interrupted = turn_return(failed);
    watch_attend();
    if (is_exec(number))
        shared[EXECUTED] = false;

    if (!failed)
        report_mappings(number, is_32_bit ? (uint32_t)result : (uint64_t)result);
    if (number == NR_MADVISE)
        report_advice();
    if (!is_32_bit && number != PARK)
        report_return(number, result, failed);

    if (interrupted && result == -EINTR) {
        shared[RESTART + 1] = arguments[0];
        shared[RESTART + 2] = arguments[0] >> 32;
        shared[RESTART] = attention = true;
    }
    if (interrupted || number == PARK || turn_should_stop())
        stop_self();
}

/* Installation. */

static void on_fork_child(void) {
    static _Atomic uint32_t nothing_asked[PLAN];
    munmap((void *)shared, (RING + RING_WORDS) * sizeof *shared);
    shared = nothing_asked;
    forked = true;
    attention = false;
    cpu_set_short_blocks(false);
}

EXPORTED int qemu_plugin_install(plugin_id id, const struct info *info, int argc, char **argv) {
    const char *path = argc == 1 ? strchr(argv[0], '=') : NULL;
    int file = path ? open(path + 1, O_RDWR | O_CLOEXEC) : -1;
    shared = mmap(NULL, (RING + RING_WORDS) * sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    /* The mapping keeps the lock until QEMU exits or calls exec, which is how etmdb learns of either. */
    if (shared == MAP_FAILED || flock(file, LOCK_SH) != 0) {
        perror("etmdb: the plugin cannot map the memory that it shares with etmdb");
        return -1;
    }
    close(file);
    if (!link_install()) {
        fputs("etmdb: the plugin cannot take over the connection of this QEMU's GDB stub\n", stderr);
        return -1;
    }
    etmdb = getppid();
    is_32_bit = strcmp(info->target_name, "arm") == 0;
    pthread_atfork(NULL, NULL, on_fork_child);
    qemu_plugin_register_vcpu_tb_trans_cb(id, WITH_DATA(on_translate, NULL));
    qemu_plugin_register_flush_cb(id, WITH_DATA(on_flush, NULL));
    qemu_plugin_register_vcpu_syscall_cb(id, WITH_DATA(on_system_call, NULL));
    qemu_plugin_register_vcpu_syscall_ret_cb(id, WITH_DATA(on_system_return, NULL));
    return 0;
}
