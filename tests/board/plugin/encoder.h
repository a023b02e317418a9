// SPDX-License-Identifier: GPL-2.0-or-later
// The packets of ETMv4 and ETE, with their compression.

#pragma once
#include "common.h"

enum exception_type {
    CALL = 2, TRAP = 3, SYSTEM_ERROR = 4, INSTRUCTION_DEBUG = 6, DATA_DEBUG = 7, ALIGNMENT = 10, INSTRUCTION_FAULT = 11,
    DATA_FAULT = 12, IRQ = 14, FIQ = 15,
};

// A context is the state of the CPU that the trace reports. The CPU is always non-secure, and in AArch64.
struct context {
    unsigned level;
    bool has_id;
    uint32_t id;
};

struct encoder {
    // The owner empties this. It has room for all that one event adds.
    uint8_t bytes[384];
    size_t size;

    // These atoms are not written yet, and the oldest is bit 0. A target may be waiting behind them.
    uint32_t atoms;
    unsigned atom_count;
    bool has_target;
    uint64_t target;

    // Later packets are compressed against these.
    uint64_t addresses[3], timestamp;
};

void encode_atom(struct encoder *, bool is_taken);
// Gives the address that the last branch led to.
void encode_target(struct encoder *, uint64_t address);
// Writes the atoms and the target that are waiting. Every packet below does this first.
void encode_waiting(struct encoder *);

// Writes A-sync and Trace Info. The threshold is that of cycle counts, or 0 if they are off.
void encode_sync(struct encoder *, unsigned cycle_threshold);
void encode_trace_on(struct encoder *);
void encode_overflow(struct encoder *);
void encode_full_address(struct encoder *, uint64_t address);
void encode_context(struct encoder *, struct context);
void encode_address_with_context(struct encoder *, uint64_t address, struct context);
void encode_exception(struct encoder *, enum exception_type, uint64_t return_address);
// The short form says that the return address is also where the last waypoint led, so that needs no packet.
void encode_short_exception(struct encoder *, enum exception_type, uint64_t return_address);
void encode_exception_return(struct encoder *);
void encode_timestamp(struct encoder *, uint64_t time);
void encode_timestamp_with_cycles(struct encoder *, uint64_t time, uint64_t cycles);
void encode_cycle_count(struct encoder *, uint64_t cycles_over_threshold);
