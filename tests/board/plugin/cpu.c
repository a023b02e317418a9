// SPDX-License-Identifier: GPL-2.0-or-later
// Reads the CPUs' registers, and makes translated code report its blocks and waypoints.

#include "cpu.h"
#include "tracer.h"

// These fields of ID_AA64DFR0_EL1 announce an ETE, TRFCR_EL1 and a TRBE.
#define DFR0_TRACE_VER BIT(4)
#define DFR0_TRACE_FILT BIT(40)
#define DFR0_TRACE_BUFFER BIT(44)

static const char *const REGISTER_NAMES[CPU_REGISTER_COUNT] = {
    [PC] = "pc", [CPSR] = "cpsr", [ELR] = "ELR_EL1", [ESR] = "ESR_EL1", [CONTEXTIDR] = "CONTEXTIDR_EL1",
    [TTBR1] = "TTBR1_EL1", [DFR0] = "ID_AA64DFR0_EL1",
};

// Each row matches a group of A64 waypoints, and says where a direct branch keeps its distance. The first match wins.
static const struct encoding {
    uint32_t mask, value;
    enum waypoint_kind kind;
    bool links;
    unsigned low_bit, width;
} ENCODINGS[] = {
    {0xfc000000, 0x14000000, DIRECT_BRANCH, false, 0, 26},      // B
    {0xfc000000, 0x94000000, DIRECT_BRANCH, true, 0, 26},       // BL
    {0xff000000, 0x54000000, CONDITIONAL_BRANCH, false, 5, 19}, // B.cond
    {0x7e000000, 0x34000000, CONDITIONAL_BRANCH, false, 5, 19}, // CBZ, CBNZ
    {0x7e000000, 0x36000000, CONDITIONAL_BRANCH, false, 5, 14}, // TBZ, TBNZ
    {0xfffff0ff, 0xd50330df, BARRIER, false, 0, 0},             // ISB
    {0xffff0000, 0xd69f0000, EXCEPTION_RETURN, false, 0, 0},    // ERET
    {0xfeff0000, 0xd63f0000, INDIRECT_BRANCH, true, 0, 0},      // BLR, with or without authentication
    {0xfe9f0000, 0xd61f0000, INDIRECT_BRANCH, false, 0, 0},     // BR and RET, likewise
};

static struct cpu {
    _Alignas(CACHE_LINE) struct glib_array *buffer;
    void *handles[CPU_REGISTER_COUNT];
    uint64_t dfr0;
} cpus[MAX_CPUS];

static void *scoreboard;
static unsigned cpus_with_ete;

uint64_t cpu_read(unsigned cpu, enum cpu_register which)
{
    struct glib_array *buffer = cpus[cpu].buffer;

    buffer->length = 0;
    if (qemu_plugin_read_register(cpus[cpu].handles[which], buffer) == sizeof(uint64_t))
        return *(uint64_t *)buffer->data;
    return *(uint32_t *)buffer->data;
}

struct progress *cpu_progress(unsigned cpu)
{
    return qemu_plugin_scoreboard_find(scoreboard, cpu);
}

void cpu_add_register(unsigned cpu, struct system_register description, void *opaque)
{
    description.name = "board";
    description.state = A64_ONLY;
    description.flags = REPLACES | DOES_IO | HAS_NO_STATE;
    description.rights = description.write ? EL1_READ_WRITE : EL1_READ;
    define_one_arm_cp_reg_with_opaque(qemu_get_cpu(cpu), &description, opaque);
}

static void *find_register(const struct glib_array *all, const char *name)
{
    const struct register_name *entries = (const struct register_name *)all->data;

    for (unsigned i = 0; i < all->length; i++)
        if (strcmp(entries[i].name, name) == 0)
            return entries[i].handle;
    errx(EXIT_FAILURE, "the board needs the register %s, which QEMU does not show", name);
}

// The CPUs share translated code, so a register in which they differ cannot be a constant, and all must have it.
static uint64_t read_dfr0(UNUSED void *qemu_cpu, const struct system_register *dfr0)
{
    return ((const struct cpu *)dfr0->opaque)->dfr0;
}

// This runs on the CPU's own thread before its first instruction, and may come before or after the devices are made.
static void start_cpu(UNUSED plugin_id plugin, unsigned cpu)
{
    const struct glib_array *all = qemu_plugin_get_registers();

    cpus[cpu].buffer = g_byte_array_sized_new(2 * sizeof(uint64_t));
    for (int which = 0; which < CPU_REGISTER_COUNT; which++)
        cpus[cpu].handles[which] = find_register(all, REGISTER_NAMES[which]);
    cpus[cpu].dfr0 = cpu_read(cpu, DFR0);
    if (cpus_with_ete & BIT(cpu))
        cpus[cpu].dfr0 |= DFR0_TRACE_VER | DFR0_TRACE_FILT | DFR0_TRACE_BUFFER;
    if (cpus_with_ete)
        cpu_add_register(cpu, (struct system_register){.op0 = 3, .crm = 5, .read = read_dfr0}, &cpus[cpu]);
}

static int32_t branch_distance(uint32_t opcode, const struct encoding *encoding)
{
    unsigned spare_bits = 32 - encoding->width;

    if (!encoding->width)
        return INSTRUCTION_SIZE;
    return ((int32_t)(opcode << (spare_bits - encoding->low_bit)) >> spare_bits) * INSTRUCTION_SIZE;
}

static union waypoint classify(uint32_t opcode, uint16_t offset)
{
    for (const struct encoding *encoding = ENCODINGS; encoding < ENCODINGS + COUNT(ENCODINGS); encoding++)
        if ((opcode & encoding->mask) == encoding->value)
            return (union waypoint){.kind = encoding->kind, .links = encoding->links, .offset = offset,
                                    .distance = branch_distance(opcode, encoding)};
    return (union waypoint){0};
}

// QEMU leaves a block halfway at a fault or at a device's register, so the last instruction reports for itself.
static void instrument(UNUSED plugin_id plugin, void *translation)
{
    struct slot is_watched = {scoreboard, offsetof(struct progress, is_watched)};
    struct slot last_waypoint = {scoreboard, offsetof(struct progress, waypoint)};
    union block block = {0};
    uint32_t opcode = 0;

    block.page_offset = qemu_plugin_tb_vaddr(translation) % PAGE_SIZE;
    block.length = qemu_plugin_tb_n_insns(translation);
    qemu_plugin_register_vcpu_tb_exec_cond_cb(translation, tracer_enter_block, READS_REGISTERS, IF_NOT_EQUAL,
                                              is_watched, 0, block.word);

    void *last = qemu_plugin_tb_get_insn(translation, block.length - 1);
    qemu_plugin_insn_data(last, &opcode, sizeof opcode);
    union waypoint waypoint = classify(opcode, (block.length - 1) * INSTRUCTION_SIZE);
    if (waypoint.kind)
        qemu_plugin_register_vcpu_insn_exec_inline_per_vcpu(last, INLINE_STORE, last_waypoint, waypoint.word);
    watch_for_spinning(translation);
}

void cpus_follow(plugin_id plugin, unsigned ete_cpus)
{
    cpus_with_ete = ete_cpus;
    // The entries are far enough apart that no two CPUs share a cache line.
    scoreboard = qemu_plugin_scoreboard_new(2 * CACHE_LINE);
    qemu_plugin_register_vcpu_init_cb(plugin, start_cpu);
    qemu_plugin_register_vcpu_tb_trans_cb(plugin, instrument);
}
