/* What we use of version INTERFACE of QEMU's plugin interface. QEMU's header is seldom packaged. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORTED __attribute__((visibility("default")))

typedef uint64_t plugin_id;
struct block;
struct instruction;
/* The start of QEMU's qemu_info_t. The later fields are not needed. */
struct info {
    const char *target_name;
};

/* Up to version 6, a callback's first argument is the plugin's ID. From 7 on, its last is a pointer of our choosing. */
#if INTERFACE < 7
#define CALLBACK_PARAMETERS(...) plugin_id id, ##__VA_ARGS__
#define WITH_DATA(callback, data) callback
#else
#define CALLBACK_PARAMETERS(...) __VA_ARGS__ __VA_OPT__(, ) void *data
#define WITH_DATA(callback, data) callback, data
#endif

typedef void on_execute(unsigned cpu, void *data);
typedef void on_block(CALLBACK_PARAMETERS(struct block *));
typedef void on_event(CALLBACK_PARAMETERS());
typedef void on_call(CALLBACK_PARAMETERS(unsigned cpu, int64_t number, uint64_t, uint64_t, uint64_t, uint64_t, uint64_t,
                                         uint64_t, uint64_t, uint64_t));
typedef void on_return(CALLBACK_PARAMETERS(unsigned cpu, int64_t number, int64_t result));
typedef uint32_t access_info;
typedef void on_memory(unsigned cpu, access_info, uint64_t address, void *data);

enum { READS_NO_REGISTERS };
enum { LOADS_AND_STORES = 3 };

void qemu_plugin_register_vcpu_tb_trans_cb(plugin_id, WITH_DATA(on_block *, void *));
void qemu_plugin_register_flush_cb(plugin_id, WITH_DATA(on_event *, void *));
void qemu_plugin_register_vcpu_syscall_cb(plugin_id, WITH_DATA(on_call *, void *));
void qemu_plugin_register_vcpu_syscall_ret_cb(plugin_id, WITH_DATA(on_return *, void *));
void qemu_plugin_register_vcpu_tb_exec_cb(struct block *, on_execute *, int flags, void *data);
void qemu_plugin_register_vcpu_insn_exec_cb(struct instruction *, on_execute *, int flags, void *data);
void qemu_plugin_register_vcpu_mem_cb(struct instruction *, on_memory *, int flags, int accesses, void *data);

unsigned qemu_plugin_mem_size_shift(access_info);
bool qemu_plugin_mem_is_store(access_info);
uint64_t qemu_plugin_tb_vaddr(const struct block *);
size_t qemu_plugin_tb_n_insns(const struct block *);
struct instruction *qemu_plugin_tb_get_insn(const struct block *, size_t index);
uint64_t qemu_plugin_insn_vaddr(const struct instruction *);
size_t qemu_plugin_insn_size(const struct instruction *);
void *qemu_plugin_insn_haddr(const struct instruction *);
