// SPDX-License-Identifier: GPL-2.0-or-later
// A TRBE writes unframed trace to a kernel address, and stops and interrupts when it reaches its limit.

#include <inttypes.h>

#include "trbe.h"

// The registers are numbered by op2.
enum { TRBLIMITR, TRBPTR, TRBBASER, TRBSR, TRBIDR = 7, REGISTER_COUNT };
enum { TRBLIMITR_ENABLED = BIT(0) };
enum { TRBSR_FILLED = 1, TRBSR_STOPPED = BIT(17), TRBSR_WRAPPED = BIT(20), TRBSR_INTERRUPTS = BIT(22) };
enum { TRBIDR_ALIGNED_TO_64 = 6, TRBIDR_UPDATES_FLAGS = BIT(5) };

// The virt machine's GIC has its shared inputs first, and then those of each CPU. The TRBE has PPI 6.
enum { SHARED_INPUTS = 256, INPUTS_PER_CPU = 32, TRBE_INPUT = 16 + 6 };

// These describe page tables with 4 KiB pages and 48-bit addresses.
enum { TOP_SHIFT = 39, PAGE_SHIFT = 12, INDEX_BITS = 9, ENTRY_VALID = BIT(0), ENTRY_IS_TABLE = BIT(1) };
#define ENTRY_ADDRESS 0x0000fffffffff000

struct trbe {
    uint64_t registers[REGISTER_COUNT];
    struct tracer *tracer;
    void *interrupt;
};

static uint64_t translate(unsigned cpu, uint64_t address)
{
    uint64_t entry = cpu_read(cpu, TTBR1);

    for (int shift = TOP_SHIFT;; shift -= INDEX_BITS) {
        uint64_t index = (address >> shift) % BIT(INDEX_BITS);

        cpu_physical_memory_rw((entry & ENTRY_ADDRESS) + index * sizeof entry, &entry, sizeof entry, false);
        if (!(entry & ENTRY_VALID))
            errx(EXIT_FAILURE, "the TRBE's buffer is not mapped at %#" PRIx64, address);
        if (shift == PAGE_SHIFT || !(entry & ENTRY_IS_TABLE))
            return (entry & ENTRY_ADDRESS & -BIT(shift)) | address % BIT(shift);
    }
}

static void update_interrupt(struct trbe *trbe)
{
    bool had_lock = bql_locked();

    if (!had_lock)
        bql_lock_impl(__FILE__, __LINE__);
    qemu_set_irq(trbe->interrupt, !!(trbe->registers[TRBSR] & TRBSR_INTERRUPTS));
    if (!had_lock)
        bql_unlock();
}

void trbe_receive(struct trbe *trbe, const uint8_t *bytes, size_t size)
{
    uint64_t *registers = trbe->registers;

    while (size && registers[TRBLIMITR] & TRBLIMITR_ENABLED && !(registers[TRBSR] & TRBSR_STOPPED)) {
        size_t room = PAGE_SIZE - registers[TRBPTR] % PAGE_SIZE, length = size < room ? size : room;

        cpu_physical_memory_rw(translate(trbe->tracer->cpu, registers[TRBPTR]), (void *)bytes, length, true);
        bytes += length;
        size -= length;
        registers[TRBPTR] += length;
        if (registers[TRBPTR] >= (registers[TRBLIMITR] & -(uint64_t)PAGE_SIZE)) {
            registers[TRBPTR] = registers[TRBBASER];
            registers[TRBSR] = TRBSR_FILLED | TRBSR_STOPPED | TRBSR_WRAPPED | TRBSR_INTERRUPTS;
            update_interrupt(trbe);
        }
    }
}

// The driver runs TSB CSYNC before it looks, which QEMU ignores. So every access flushes the tracer.
static uint64_t read_register(UNUSED void *cpu, const struct system_register *which)
{
    struct trbe *trbe = which->opaque;

    tracer_flush(trbe->tracer);
    return trbe->registers[which->op2];
}

static void write_register(UNUSED void *cpu, const struct system_register *which, uint64_t value)
{
    struct trbe *trbe = which->opaque;

    tracer_flush(trbe->tracer);
    if (which->op2 == TRBLIMITR && value & TRBLIMITR_ENABLED)
        tracer_request_sync(trbe->tracer);
    if (which->op2 != TRBIDR)
        trbe->registers[which->op2] = value;
    if (which->op2 == TRBSR)
        update_interrupt(trbe);
}

struct trbe *trbe_create(struct tracer *tracer)
{
    struct trbe *trbe = allocate(sizeof *trbe);
    struct system_register description = {.op0 = 3, .crn = 9, .crm = 11, .read = read_register, .write = write_register};
    void *gic = object_resolve_path_type("", "arm_gic", NULL);

    trbe->tracer = tracer;
    trbe->registers[TRBIDR] = TRBIDR_ALIGNED_TO_64 | TRBIDR_UPDATES_FLAGS;
    trbe->interrupt = qdev_get_gpio_in(gic, SHARED_INPUTS + INPUTS_PER_CPU * tracer->cpu + TRBE_INPUT);
    for (; description.op2 < REGISTER_COUNT; description.op2++)
        cpu_add_register(tracer->cpu, description, trbe);
    return trbe;
}
