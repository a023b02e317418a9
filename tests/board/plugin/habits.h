// SPDX-License-Identifier: GPL-2.0-or-later
// What the guest can change while it runs: the habits of real tracers, faults, and frames for a sink to deliver.
// docs/test-rig.md describes each.

#pragma once
#include <stdatomic.h>

#include "common.h"

enum habit {
    A53_OPENING,
    A53_ZERO_OPENING,
    TRACE_ON_IN_SYNC,
    OVERFLOW,
    DENSE_TIMESTAMPS,
    COARSE_TIMESTAMPS,
    SKEWED_TIMESTAMPS,
    SHORT_EXCEPTION,
    LEAVING_ADDRESS,
    EARLY_EXCEPTION,
    SILENT,
    WRONG_ATOMS,
    PTM,
    // Each of these is a fault, which occurs once. Its value says at which opportunity.
    CLAIMED_SINK,
    SKIPPED_COPY,
    STALE_COPY,
    HABIT_COUNT,
};

extern atomic_uint habits[HABIT_COUNT];

// Returns the habit's value, which is 0 if it is off.
static inline unsigned habit(enum habit which)
{
    return atomic_load_explicit(&habits[which], memory_order_relaxed);
}

// Counts an opportunity for a fault, and says whether the fault is to occur now. The caller holds the bus's lock.
bool fault_is_due(enum habit fault);

// Adds to the number of losses, which the guest can read.
void count_loss(void);

struct feed {
    size_t size;
    uint8_t frames[];
};

// Returns the frames that the guest has fed since the last call, or NULL. The caller frees them.
struct feed *take_feed(void);
