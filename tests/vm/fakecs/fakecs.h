/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Modelled CoreSight devices under the kernel's real CoreSight core. For tests
 * only. Trace flows one way:
 *
 *   hooks -> stepping -> viewinst -> encoder -> formatter -> sink -> AUX area
 *                                                    feed ----^
 */
#ifndef FAKECS_H
#define FAKECS_H

#undef pr_fmt
#define pr_fmt(fmt) "fakecs: " fmt

#include <linux/coresight.h>
#include <linux/ptrace.h>
#include <linux/types.h>
#include <linux/uaccess.h>

/* devices.c */

struct trace_ram;

struct sink {
	raw_spinlock_t lock;
	bool raw;			/* Unframed, as a TRBE is. */
	bool forgets_joiners;		/* As an ETB does. */
	bool stopped;			/* It takes no trace, though in use. */
	bool was_shared;		/* Several CPUs have held it at once. */
	pid_t owner;
	struct trace_ram *ram;		/* Where trace goes while it is in use. */
	struct trace_ram *own_ram;	/* An ETF's. */
};

struct fakecs_device {
	char name[16];
	int cpu;			/* Sources only. */
	bool ete;			/* Sources only. */
	bool basic;			/* A source with no optional feature. */
	struct sink sink;		/* Sinks only. */
	struct coresight_desc desc;
	struct fakecs_device *output;
	int output_port;		/* Which of @output's inputs. */
	struct fwnode_handle *fwnode;
	struct platform_device *pdev;
	struct coresight_device *csdev;
};

static inline struct fakecs_device *to_fakecs(struct coresight_device *csdev)
{
	return dev_get_drvdata(csdev->dev.parent);
}

int devices_register(void);
void devices_unregister(void);

/* source.c */

void source_describe(struct fakecs_device *device, int cpu, bool ete, bool basic);

/* sink.c */

#define FRAME_SIZE	16
#define FRAME_PAYLOAD	14

void sink_describe_etr(struct fakecs_device *device, int number);
void sink_describe_trbe(struct fakecs_device *device, int number);
int sink_describe_etf(struct fakecs_device *device, int number);
int sink_describe_etb(struct fakecs_device *device, int number);
void sink_forget(struct fakecs_device *device);
struct sink *sink_for_this_cpu(void);
void sink_write(struct sink *sink, const u8 *bytes, size_t length);

/* ram.c */

struct trace_ram {
	u8 *bytes;
	size_t size;
	size_t written;			/* Since the sink started; can exceed @size. */
	struct sink *sink;		/* With @owner, who may share it. */
	pid_t owner;
	unsigned int users;
	struct list_head link;
};

struct trace_ram *ram_get(size_t size, struct sink *shared_on, pid_t owner);
void ram_put(struct trace_ram *ram);
void ram_write(struct trace_ram *ram, const u8 *bytes, size_t length);

/* faults.c */

enum fault {
	FAULT_REFUSE,
	FAULT_SKIP_COPY,
	FAULT_STALE,
	FAULT_COLLIDE,
	FAULT_COUNT,
};

bool fault_strikes(enum fault fault);

/* feed.c */

int feed_register(void);
void feed_unregister(void);
void feed_drain(struct trace_ram *ram);

/* formatter.c */

struct formatter {
	struct sink *sink;
	u8 trace_id;
	u8 pending[FRAME_PAYLOAD];
	unsigned int count;
};

void formatter_put(struct formatter *formatter, u8 byte);
void formatter_flush(struct formatter *formatter);

/* encoder.c */

enum etm_exception {
	ETM_CALL = 2,
	ETM_TRAP = 3,
	ETM_INSTRUCTION_DEBUG = 6,
	ETM_DATA_DEBUG = 7,
	ETM_ALIGNMENT = 10,
	ETM_INSTRUCTION_FAULT = 11,
	ETM_DATA_FAULT = 12,
	ETM_IRQ = 14,
};

#define RETURN_STACK_DEPTH	8
#define MAX_RANGES		8

struct address_range {
	unsigned long start, end;
};

struct encoder {
	struct formatter output;
	bool context_ids;
	bool timestamps;
	bool cycle_counts;
	bool return_stack;
	bool kernel;
	pid_t spared;			/* A process that is not followed. */
	struct address_range ranges[MAX_RANGES];
	unsigned int range_count;	/* With none, all code is traced. */

	bool viewing;			/* The last instruction was traced. */
	unsigned int bytes_since_sync;
	unsigned int cycles;		/* Since the last count. */
	u64 returns[RETURN_STACK_DEPTH];
	unsigned int return_count;
};

void encode_sync(struct encoder *encoder);
void encode_timestamp(struct encoder *encoder);
void encode_trace_on(struct encoder *encoder, u64 pc);
void encode_instruction(struct encoder *encoder, u32 insn, u64 pc, u64 next);
void encode_exception(struct encoder *encoder, enum etm_exception type,
		      u64 return_address);
void encode_kernel_entry(struct encoder *encoder, u64 pc);

/* viewinst.c */

void view_resume(struct encoder *encoder, u64 pc);
void view_instruction(struct encoder *encoder, u32 insn, u64 pc, u64 next);
void view_exception(struct encoder *encoder, enum etm_exception type,
		    u64 return_address);

/* stepping.c: all of these need interrupts off. */

enum step_verdict {
	STEP_SWALLOW,		/* The trap was ours. */
	STEP_DELIVER,		/* It completes a debugger's step. */
	STEP_FAULT_IN,		/* Ours, and exclusive_fault_in() must run. */
};

void stepping_start(struct encoder *encoder);
void stepping_stop(void);
enum step_verdict stepping_on_trap(void);
void stepping_on_exception(enum etm_exception type);
void stepping_on_system_call(u64 handler);
void stepping_on_return(void);
void stepping_on_switch(struct task_struct *next);

/* exclusive.c */

enum exclusive_result {
	EXCLUSIVE_NOT_EMULATED,
	EXCLUSIVE_EMULATED,
	EXCLUSIVE_NOT_WRITABLE,
};

enum exclusive_result exclusive_emulate(struct pt_regs *regs, u32 insn);
void exclusive_clear(void);
void exclusive_fault_in(unsigned long esr, struct pt_regs *regs);

/* hooks.c */

int hooks_install(void);
void hooks_remove(void);

/* Returns 0, a permanently undefined instruction, if @pc cannot be read. */
static inline u32 fetch_instruction(u64 pc)
{
	u32 insn;

	if (copy_from_user_nofault(&insn, (void __user *)pc, sizeof(insn)))
		return 0;
	return insn;
}

#endif /* FAKECS_H */
