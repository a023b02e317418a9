/* The part of QEMU's plugin interface that is the same from version 1 to version 5. QEMU's header is seldom packaged. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define EXPORTED __attribute__((visibility("default")))

typedef uint64_t plugin_id;
struct block;
struct instruction;
/* Only its start. */
struct info {
    const char *target_name;
};

typedef void on_execute(unsigned cpu, void *data);
typedef void on_call(plugin_id, unsigned cpu, int64_t number, uint64_t, uint64_t, uint64_t, uint64_t, uint64_t,
                     uint64_t, uint64_t, uint64_t);
typedef void on_return(plugin_id, unsigned cpu, int64_t number, int64_t result);

enum { READS_NO_REGISTERS };

void qemu_plugin_register_vcpu_tb_trans_cb(plugin_id, void (*)(plugin_id, struct block *));
void qemu_plugin_register_flush_cb(plugin_id, void (*)(plugin_id));
void qemu_plugin_register_vcpu_syscall_cb(plugin_id, on_call *);
void qemu_plugin_register_vcpu_syscall_ret_cb(plugin_id, on_return *);
void qemu_plugin_register_vcpu_tb_exec_cb(struct block *, on_execute *, int flags, void *data);
void qemu_plugin_register_vcpu_insn_exec_cb(struct instruction *, on_execute *, int flags, void *data);

uint64_t qemu_plugin_tb_vaddr(const struct block *);
size_t qemu_plugin_tb_n_insns(const struct block *);
struct instruction *qemu_plugin_tb_get_insn(const struct block *, size_t index);
uint64_t qemu_plugin_insn_vaddr(const struct instruction *);
size_t qemu_plugin_insn_size(const struct instruction *);
void *qemu_plugin_insn_haddr(const struct instruction *);
