/*
 * Remembers what etmdb needs of each kind of system call. The plugin has no table of calls: it waits at the first of a
 * kind, and etmdb says what to copy. Only the thread that has the turn comes here.
 */
#include <string.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "plugin.h"

enum { ROWS = 512, PLANS_PER_ROW = 16 };

struct entry {
    uint64_t number, arguments[6];
    struct plan plan;
};

/* The newest plans for the calls with one number. */
static struct row {
    size_t learnt;
    struct entry entries[PLANS_PER_ROW];
} rows[ROWS];

static bool matches(const struct entry *entry, uint64_t number, const uint64_t arguments[6]) {
    for (size_t i = 0; i < 6; i++)
        if (entry->plan.deciding_arguments >> i & 1 && entry->arguments[i] != arguments[i])
            return false;
    return entry->number == number;
}

bool plan_find(uint64_t number, const uint64_t arguments[6], struct plan *plan) {
    const struct row *row = &rows[number % ROWS];
    for (size_t i = 0; i < row->learnt && i < PLANS_PER_ROW; i++) {
        if (matches(&row->entries[i], number, arguments)) {
            *plan = row->entries[i].plan;
            return true;
        }
    }
    return false;
}

void plan_learn(uint64_t number, const uint64_t arguments[6], struct plan *plan) {
    struct row *row = &rows[number % ROWS];
    struct entry *entry = &row->entries[row->learnt++ % PLANS_PER_ROW];
    memcpy(plan, (const void *)&shared[PLAN], sizeof *plan);
    entry->number = number;
    memcpy(entry->arguments, arguments, sizeof entry->arguments);
    entry->plan = *plan;
}

uint64_t buffer_length(const struct buffer *buffer, const uint64_t arguments[6], uint64_t result) {
    uint32_t count = buffer->counted == COUNT_RESULT ? result : arguments[buffer->argument];
    if (buffer->counted == COUNT_BEHIND && read_guest(untagged(arguments[buffer->argument]), &count, 4) != 4)
        count = 0;
    return arguments[buffer->pointer] ? buffer->least_size + (uint64_t)count * buffer->bits / 8 : 0;
}

uint64_t untagged(uint64_t pointer) {
    return pointer & UINT64_MAX >> 8;
}

/* It reads through the kernel, because the guest's pointer may be bad. */
size_t read_guest(uint64_t address, void *bytes, size_t length) {
    static __thread pid_t self;
    if (address == 0 || length == 0)
        return 0;
    /* The process's own ID will not do once its first thread has exited. */
    self = self ? self : syscall(SYS_gettid);
    struct iovec local = {bytes, length}, guest = {(void *)(uintptr_t)(guest_base + address), length};
    ssize_t copied = process_vm_readv(self, &local, 1, &guest, 1, 0);
    return copied < 0 ? 0 : copied;
}
