// SPDX-License-Identifier: GPL-2.0-or-later
// The AArch64 CPUs as a tracer sees them: their registers, and the blocks and branches that they run.

#pragma once
#include "common.h"

enum cpu_register { PC, CPSR, ELR, ESR, CONTEXTIDR, TTBR1, DFR0, CPU_REGISTER_COUNT };

// A waypoint is an instruction that the trace has an atom for. The architecture calls it a P0 instruction.
enum waypoint_kind { NO_WAYPOINT, CONDITIONAL_BRANCH, DIRECT_BRANCH, INDIRECT_BRANCH, BARRIER, EXCEPTION_RETURN };

// This fits in a word, so that translated code can store it with one instruction.
union waypoint {
    uint64_t word;
    struct {
        uint8_t kind;
        bool links;
        uint16_t offset;  // It is this many bytes into its block.
        int32_t distance; // A direct branch leads this many bytes on.
    };
};

// A block is a run of instructions that QEMU has translated. QEMU reuses it wherever its page is mapped.
union block {
    void *word;
    struct {
        uint16_t page_offset;
        uint16_t length; // It has this many instructions.
    };
};

// Translated code shares these words with a CPU's tracer.
struct progress {
    uint64_t is_watched;     // Each block calls tracer_enter_block if this is set.
    union waypoint waypoint; // A block that ends with a waypoint stores it here, just before it runs it.
};

// Has QEMU report to the tracers. The CPUs in the mask will say that they have an ETE and a TRBE.
void cpus_follow(plugin_id, unsigned ete_cpus);

// Instruments the hints in a block that Linux runs as it waits for another CPU.
void watch_for_spinning(void *translation);

// These two work only on that CPU's thread.
uint64_t cpu_read(unsigned cpu, enum cpu_register);
struct progress *cpu_progress(unsigned cpu);

// Gives a CPU a system register that calls the description's functions.
void cpu_add_register(unsigned cpu, struct system_register description, void *opaque);
