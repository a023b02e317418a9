// SPDX-License-Identifier: GPL-2.0-or-later
// What the board calls in Debian's QEMU 10.0. These declarations stand in for its headers, which no package has.

#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// This part is the public interface for plugins.

enum { PLUGIN_VERSION = 4 };
enum { READS_NOTHING = 0, READS_REGISTERS = 1, IF_NOT_EQUAL = 3, INLINE_STORE = 1 };

typedef uint64_t plugin_id;

// GLib's arrays all start with these fields.
struct glib_array {
    uint8_t *data;
    unsigned length;
};

struct register_name {
    void *handle;
    const char *name, *feature;
};

// A slot is a 64-bit field of a scoreboard, which has an entry for each CPU.
struct slot {
    void *scoreboard;
    size_t offset;
};

struct glib_array *g_byte_array_sized_new(unsigned size);
void qemu_plugin_register_vcpu_init_cb(plugin_id, void (*)(plugin_id, unsigned cpu));
void qemu_plugin_register_vcpu_tb_trans_cb(plugin_id, void (*)(plugin_id, void *block));
void qemu_plugin_register_vcpu_tb_exec_cond_cb(void *block, void (*)(unsigned cpu, void *data), int flags,
                                               int condition, struct slot, uint64_t operand, void *data);
void qemu_plugin_register_vcpu_insn_exec_inline_per_vcpu(void *instruction, int operation, struct slot, uint64_t);
void qemu_plugin_register_vcpu_insn_exec_cb(void *instruction, void (*)(unsigned cpu, void *data), int flags, void *data);
size_t qemu_plugin_tb_n_insns(void *block);
uint64_t qemu_plugin_tb_vaddr(void *block);
void *qemu_plugin_tb_get_insn(void *block, size_t index);
size_t qemu_plugin_insn_data(void *instruction, void *buffer, size_t size);
struct glib_array *qemu_plugin_get_registers(void);
int qemu_plugin_read_register(void *handle, struct glib_array *buffer);
void *qemu_plugin_scoreboard_new(size_t entry_size);
void *qemu_plugin_scoreboard_find(void *scoreboard, unsigned cpu);

// The rest is internal to QEMU. Debian builds it with loadable modules, so the executable exports these functions.

struct notifier {
    void (*notify)(struct notifier *, void *);
    void *links[2];
};

// This is QEMU's MemoryRegionOps.
struct mmio_callbacks {
    uint64_t (*read)(void *opaque, uint64_t offset, unsigned size);
    void (*write)(void *opaque, uint64_t offset, uint64_t value, unsigned size);
    void *unused[2];
    int byte_order;
    struct { unsigned least, most; bool unaligned; void *unused; } accepted;
    struct { unsigned least, most; bool unaligned; } handled;
};

// This is room for QEMU's MemoryRegion, whose fields the board does not use.
struct memory_region {
    _Alignas(64) char opaque[2048];
};

// This is QEMU's ARMCPRegInfo.
struct system_register {
    const char *name;
    uint8_t coprocessor, crn, crm, op0, op1, op2;
    int state, flags, rights, unused[3];
    void *opaque;
    uint64_t constant;
    void *unused_too[4];
    uint64_t (*read)(void *cpu, const struct system_register *);
    void (*write)(void *cpu, const struct system_register *, uint64_t value);
    char rest[128];
};

enum { A64_ONLY = 1 };
enum { REPLACES = 1 << 7, DOES_IO = 1 << 9, HAS_NO_STATE = 1 << 10 };
enum { EL1_READ = 0xa8, EL1_READ_WRITE = 0xfc };
enum { VIRTUAL_CLOCK = 1 };

void qemu_add_machine_init_done_notifier(struct notifier *);
void *get_system_memory(void);
void memory_region_init_io(struct memory_region *, void *owner, const struct mmio_callbacks *, void *opaque,
                           const char *name, uint64_t size);
void memory_region_add_subregion(void *parent, uint64_t address, struct memory_region *);
void cpu_physical_memory_rw(uint64_t address, void *buffer, uint64_t size, bool is_write);
void *qemu_get_cpu(int cpu);
void arm_register_el_change_hook(void *cpu, void (*)(void *cpu, void *opaque), void *opaque);
void define_one_arm_cp_reg_with_opaque(void *cpu, const struct system_register *, void *opaque);
int64_t qemu_clock_get_ns(int clock);
void *object_resolve_path_type(const char *path, const char *type, bool *is_ambiguous);
void *qdev_get_gpio_in(void *device, int line);
void qemu_set_irq(void *line, int level);
bool bql_locked(void);
void bql_lock_impl(const char *file, int line);
void bql_unlock(void);
