/* What the plugin's files share. The names in capitals come from layout.rs. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#pragma GCC visibility push(hidden)

/* AArch64's system calls. */
enum {
    /* These two stand for calls that only a 32-bit program has. */
    NR_OTHER = -1,
    NR_FORK = -2,
    NR_EPOLL_PWAIT = 22,
    NR_PSELECT6 = 72,
    NR_PPOLL = 73,
    NR_EXIT = 93,
    NR_EXIT_GROUP = 94,
    NR_FUTEX = 98,
    NR_NANOSLEEP = 101,
    NR_CLOCK_NANOSLEEP = 115,
    NR_SCHED_YIELD = 124,
    NR_RT_SIGRETURN = 139,
    NR_BRK = 214,
    NR_MUNMAP = 215,
    NR_MREMAP = 216,
    NR_CLONE = 220,
    NR_EXECVE = 221,
    NR_MMAP = 222,
    NR_MPROTECT = 226,
    NR_MADVISE = 233,
    NR_EXECVEAT = 281,
};

/* plugin.c */

/* The memory shared with etmdb. */
extern _Atomic uint32_t *shared;
/* True in a child process, which is neither traced nor debugged. */
extern bool forked;
/* The process ID of etmdb. */
extern pid_t etmdb;
void announce_thread(pid_t id);

/* aarch32.c */

/* The AArch64 call that is of the same kind. */
int64_t aarch32_system_call(int64_t number);
struct block;
uint32_t aarch32_isa(const struct block *, const uint16_t *code);

/* turns.c */

/* Set when the running thread must call turn_attend before its next block. */
extern atomic_bool attention;
void turn_attend(void);

enum call_kind {
    /* Other threads run only if it turns out to take a while. */
    CALL_BRIEF,
    /* Other threads run at once. */
    CALL_WAITS,
    /* No other thread runs until it is over. */
    CALL_ALONE,
    /* The thread that it makes runs first. */
    CALL_SPAWNS,
};
void turn_call(enum call_kind kind);
/* Waits for the turn. Returns whether the call was interrupted so that the thread would stop. */
bool turn_return(bool failed);
/* Whether etmdb wants this thread to stop now that its call has returned. */
bool turn_should_stop(void);
/* Starts the thread that ends turns and carries out etmdb's requests. */
void start_keeping_time(void);

/* link.c */

/* Takes the stub's connection over, before QEMU opens it. Returns whether it could. */
bool link_install(void);

/* patch.c */

/* Makes QEMU's executable call `function` in place of the C library's `name`. Returns whether it uses that name. */
bool rebind(const char *name, void *function);
/* Undoes that. */
void unbind(const char *name);
/* Returns where the executable has these bytes, or NULL. */
const void *find_constant(const void *bytes, size_t size);
/* Overwrites an aligned word of the executable, even a read-only one. Returns whether it could. */
bool patch_word(const void *word, const void *value, size_t size);

/* stop.c */

/* Must come after QEMU has installed its signal handlers. */
void stop_prepare(void);
/* Makes this thread enter QEMU's stub, with SIGSTOP, after the block or system call that it is in. */
void stop_self(void);
/* The same for a thread that is in a system call. */
void stop_other(pid_t id);

#pragma GCC visibility pop
