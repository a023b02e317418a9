/* What the plugin's files share. build.rs makes system_calls.h, and the other names in capitals from layout.rs. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#include "system_calls.h"

#pragma GCC visibility push(hidden)

/* System calls go by AArch64's numbers. These two stand for calls that only a 32-bit program has. */
enum { NR_OTHER = -1, NR_FORK = -2 };

/* plugin.c */

/* The memory shared with etmdb. */
extern _Atomic uint32_t *shared;
/* True in a child process, which is neither traced nor debugged. */
extern bool forked;
/* The host address of the guest's address zero. */
extern uintptr_t guest_base;
/* The process ID of etmdb. */
extern pid_t etmdb;
/* Tells etmdb that the following events are this thread's. */
void announce_thread(pid_t id);
/* Tells etmdb of an access to watched memory. `kind` is one of the ACCESS values. */
void report_access(uint32_t kind, uint64_t address, uint64_t length);

/* aarch32.c */

/* Returns the AArch64 call that is of the same kind as this 32-bit one. */
int64_t aarch32_system_call(int64_t number);
struct block;
/* Returns ISA_A32, ISA_T32 or ISA_UNSURE for a block. */
uint32_t aarch32_isa(const struct block *, const uint16_t *code);

/* cpu.c */

/* Looks for QEMU's structure for the CPU of the thread in the stub. Returns whether it was found. */
bool cpu_find(void);
/* Returns whether this thread's blocks are being cut to one instruction. It is false if nothing has been found. */
bool cpu_has_short_blocks(void);
/* Sets that, from this thread's next block on. The thread must be in the stub or in a system call. */
void cpu_set_short_blocks(bool on);
/* Returns an A64 register at the start of a block, by the low five bits of `number`. 31 is sp. */
uint64_t cpu_register(unsigned number);

/* watch.c */

/* Carries out etmdb's wishes about watchpoints for this thread, which must be in the stub or in a system call. */
void watch_attend(void);
struct instruction;
/* These two ask QEMU for the callbacks that show what an instruction accesses. */
void watch_instrument_a64(struct instruction *, uint32_t opcode);
void watch_instrument_aarch32(struct instruction *);

/* ending.c */

/* Stops the thread before a new A64 block that may end the process. `last` is its last instruction, at `address`. */
void ending_note_block(uint64_t address, const uint32_t *last);
/* Notes whether the program survives a signal from now on. `action` is the host's address of its new sigaction. */
void ending_note_action(uint64_t signal, uint64_t action);

/* plans.c */

/* What etmdb needs of a system call. layout.rs describes the fields, at PLAN. */
struct plan {
    uint32_t deciding_arguments, stops, count;
    struct buffer {
        uint32_t pointer, least_size, counted, argument, bits;
    } buffers[MOST_COPIES];
};
/* Looks for the plan of an earlier call like this one. Returns whether there is one. */
bool plan_find(uint64_t number, const uint64_t arguments[6], struct plan *plan);
/* Takes the plan with which etmdb has just answered, and keeps it for later calls. */
void plan_learn(uint64_t number, const uint64_t arguments[6], struct plan *plan);
/* Returns how much of a buffer to copy, after a call that has returned `result`. */
uint64_t buffer_length(const struct buffer *, const uint64_t arguments[6], uint64_t result);
/* Returns the address in a pointer, whose top byte may be a tag. */
uint64_t untagged(uint64_t pointer);
/* Copies guest memory, and returns how many bytes could be read. */
size_t read_guest(uint64_t address, void *bytes, size_t length);

/* turns.c */

/* True when the running thread must call turn_attend before its next block. */
extern atomic_bool attention;
/* Registers a new thread, announces the running one to etmdb, and stops it if it must not go on. */
void turn_attend(void);

/* When other threads may run during a system call. */
enum call_kind {
    /* Other threads run only if the call turns out to take a while. */
    CALL_BRIEF,
    /* Other threads run at once. */
    CALL_WAITS,
    /* No other thread runs until the call is over. */
    CALL_ALONE,
    /* The thread that the call makes runs first. */
    CALL_SPAWNS,
};
/* Notes that this thread is entering a system call, and passes the turn on if that kind of call should. */
void turn_call(enum call_kind kind);
/* Waits for the turn. Returns whether the call was interrupted so that the thread would stop. */
bool turn_return(bool failed);
/* Returns whether etmdb wants this thread to stop now that its call has returned. */
bool turn_should_stop(void);
/* Starts the thread that ends turns and carries out etmdb's requests. */
void start_keeping_time(void);

/* link.c */

/* Takes the stub's connection over, before QEMU opens it. Returns whether that succeeded. */
bool link_install(void);

/* patch.c */

/* Makes QEMU's executable call `function` in place of the C library's `name`. Returns whether it uses that name. */
bool rebind(const char *name, void *function);
/* Undoes `rebind`, so that QEMU calls the C library's `name` again. */
void unbind(const char *name);
/* Returns where the executable has these bytes, or NULL. */
const void *find_constant(const void *bytes, size_t size);
/* Returns this thread's copy of the executable's thread-local variables, and sets `size` to their size. */
void *thread_variables(size_t *size);
/* Overwrites an aligned word of the executable, even a read-only one. Returns whether it could. */
bool patch_word(const void *word, const void *value, size_t size);

/* stop.c */

/* Sets up stop_self and stop_other. It must come after QEMU has installed its signal handlers. */
void stop_prepare(void);
/* Makes this thread enter QEMU's stub, with SIGSTOP, after the block or system call that it is in. */
void stop_self(void);
/* Makes another thread, which is in a system call, enter QEMU's stub with SIGSTOP. */
void stop_other(pid_t id);

#pragma GCC visibility pop
