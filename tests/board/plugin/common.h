// SPDX-License-Identifier: GPL-2.0-or-later
// What every part of the board uses.

#pragma once
#include <err.h>
#include <stdlib.h>
#include <string.h>

#include "qemu.h"

#define BIT(n) (1ull << (n))
#define COUNT(array) (sizeof(array) / sizeof(*(array)))
#define UNUSED __attribute__((unused))

enum { MAX_CPUS = 8, PAGE_SIZE = 4096, CACHE_LINE = 64, INSTRUCTION_SIZE = 4 };

// Returns zeroed memory that shares no cache line with any other.
static inline void *allocate(size_t size)
{
    void *memory;

    if (posix_memalign(&memory, CACHE_LINE, size))
        errx(EXIT_FAILURE, "the board is out of memory");
    return memset(memory, 0, size);
}
