// SPDX-License-Identifier: GPL-2.0-or-later
// A tracer follows what one CPU executes, and decides what the trace says of it. Only that CPU's thread touches it.

#pragma once
#include "cpu.h"
#include "encoder.h"

enum { MAX_RANGES = 4, RETURN_STACK_DEPTH = 8 };

// The driver has asked for these settings, through the registers.
struct settings {
    bool has_context_ids, has_timestamps, has_return_stack, marks_exception_returns;
    unsigned cycle_threshold;  // This is 0 if cycles are not counted.
    uint64_t sync_period;      // This is in bytes, and 0 means never.
    unsigned timestamp_period; // This is in cycles, and 0 means never.
    unsigned range_count;      // With no range, all addresses are traced.
    struct range { uint64_t first, last; } ranges[MAX_RANGES];
};

enum tracer_state {
    DISABLED,
    WAITING,    // The CPU is outside what is traced, and the trace will go on with a Trace On.
    TRACING,
    OVERFLOWED, // Trace is being lost.
};

struct tracer {
    unsigned cpu;
    // The tracer calls this with its trace.
    void (*output)(void *owner, const uint8_t *bytes, size_t size);
    void *owner;

    struct settings settings;
    enum tracer_state state;
    struct progress *progress;
    unsigned traced_levels; // This has a bit for each exception level.
    struct context context;
    bool knows_block;
    uint64_t block;       // The block that is running starts here.
    uint64_t range_start; // The last waypoint or Trace On led here.

    struct encoder encoder;
    uint64_t returns[RETURN_STACK_DEPTH];
    unsigned return_top, return_count;
    uint64_t bytes_sent, next_sync;
    uint64_t cycles, cycles_at_count, cycles_at_timestamp; // An instruction takes one cycle.
    unsigned waypoints_since_timestamp;
    bool owes_timestamp;

    // These decide when the habits of overflows and of wrong atoms show.
    unsigned overflows, since_overflow, dice, blocks_to_lose, conditional_branches;
    unsigned short random_state[3];
};

// Connects a zeroed tracer, whose first three fields are set, to its CPU.
void tracer_attach(struct tracer *);
void tracer_enable(struct tracer *, struct settings);
void tracer_disable(struct tracer *);
void tracer_set_levels(struct tracer *, unsigned levels);
void tracer_flush(struct tracer *);
void tracer_request_sync(struct tracer *);

// QEMU calls this at the start of each block at a traced level, with a `union block`.
void tracer_enter_block(unsigned cpu, void *block);
