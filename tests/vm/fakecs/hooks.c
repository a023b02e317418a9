// SPDX-License-Identifier: GPL-2.0
/*
 * Reports the kernel's entries and exits to the stepper, through ftrace. The
 * functions named here are internals of Linux 6.12. Without any one of them the
 * trace would be wrong with no sign of it, so a failed hook fails the load.
 */

#include <linux/ftrace.h>
#include <linux/kprobes.h>
#include <linux/moduleparam.h>
#include <asm/esr.h>
#include <asm/irq_regs.h>

#include "fakecs.h"

static char *extra_hook;
module_param(extra_hook, charp, 0444);
MODULE_PARM_DESC(extra_hook, "Also hook this function, to test a failed hook");

struct hook {
	const char *function;
	void (*handler)(const struct hook *hook, struct ftrace_regs *call);
	enum etm_exception type;
	unsigned long address;
	struct ftrace_ops ops;
	bool installed;
};

static void on_step(const struct hook *hook, struct ftrace_regs *call)
{
	switch (stepping_on_trap()) {
	case STEP_SWALLOW:
		ftrace_override_function_with_return(call);
		break;
	case STEP_FAULT_IN:
		ftrace_regs_set_instruction_pointer(call, (u64)exclusive_fault_in);
		break;
	case STEP_DELIVER:
		break;
	}
}

static void on_exception(const struct hook *hook, struct ftrace_regs *call)
{
	stepping_on_exception(hook->type);
}

static void on_system_call(const struct hook *hook, struct ftrace_regs *call)
{
	stepping_on_system_call(hook->address);
}

/* For handlers of (address, esr, regs) that also serve kernel mode. */
static bool is_from_user(struct ftrace_regs *call)
{
	return user_mode((struct pt_regs *)ftrace_regs_get_argument(call, 2));
}

static void on_abort(const struct hook *hook, struct ftrace_regs *call)
{
	unsigned long esr = ftrace_regs_get_argument(call, 1);

	if (is_from_user(call))
		stepping_on_exception(ESR_ELx_EC(esr) == ESR_ELx_EC_IABT_LOW ?
				      ETM_INSTRUCTION_FAULT : ETM_DATA_FAULT);
}

static void on_watchpoint(const struct hook *hook, struct ftrace_regs *call)
{
	if (is_from_user(call))
		stepping_on_exception(ETM_DATA_DEBUG);
}

static void on_breakpoint(const struct hook *hook, struct ftrace_regs *call)
{
	if (user_mode((struct pt_regs *)ftrace_regs_get_argument(call, 1)))
		stepping_on_exception(ETM_INSTRUCTION_DEBUG);
}

static void on_interrupt(const struct hook *hook, struct ftrace_regs *call)
{
	struct pt_regs *regs = get_irq_regs();

	if (regs && user_mode(regs))
		stepping_on_exception(ETM_IRQ);
}

static void on_return(const struct hook *hook, struct ftrace_regs *call)
{
	stepping_on_return();
}

static void on_switch(const struct hook *hook, struct ftrace_regs *call)
{
	stepping_on_switch((void *)ftrace_regs_get_argument(call, 0));
}

static struct hook hooks[] = {
	{ "do_el0_softstep", on_step, .ops.flags = FTRACE_OPS_FL_IPMODIFY },
	{ "do_el0_svc", on_system_call },
	{ "do_el0_undef", on_exception, ETM_TRAP },
	{ "do_el0_sys", on_exception, ETM_TRAP },
	{ "do_el0_bti", on_exception, ETM_TRAP },
	{ "do_el0_fpac", on_exception, ETM_TRAP },
	{ "do_sve_acc", on_exception, ETM_TRAP },
	{ "do_el0_brk64", on_exception, ETM_INSTRUCTION_DEBUG },
	{ "do_sp_pc_abort", on_exception, ETM_ALIGNMENT },
	{ "do_mem_abort", on_abort },
	{ "do_breakpoint", on_breakpoint },
	{ "do_watchpoint", on_watchpoint },
	{ "generic_handle_domain_irq", on_interrupt },
	/* A signal found at the end of our own trap stands for an interrupt. */
	{ "do_signal", on_exception, ETM_IRQ },
	/* The way out has no hook, but TIF_NOTIFY_RESUME leads through this. */
	{ "blkcg_maybe_throttle_current", on_return },
	{ "fpsimd_thread_switch", on_switch },
};

static struct hook extra;

static void notrace dispatch(unsigned long ip, unsigned long parent_ip,
			     struct ftrace_ops *ops, struct ftrace_regs *call)
{
	const struct hook *hook = container_of(ops, struct hook, ops);

	/* perf starts and stops events from interrupts. */
	guard(irqsave)();
	if (hook->handler)
		hook->handler(hook, call);
}

/*
 * Not exported, but a kprobe reveals it. ftrace's own search by name takes
 * seconds under emulation.
 */
static unsigned long (*lookup_symbol)(const char *name);

static int find_symbol_lookup(void)
{
	struct kprobe probe = {
		.symbol_name = "kallsyms_lookup_name",
		.flags = KPROBE_FLAG_DISABLED,
	};
	int err = register_kprobe(&probe);

	if (err) {
		pr_err("cannot find %s: %d\n", probe.symbol_name, err);
		return err;
	}
	lookup_symbol = (void *)probe.addr;
	unregister_kprobe(&probe);
	return 0;
}

static int install(struct hook *hook)
{
	unsigned long address = lookup_symbol(hook->function);
	int err = -ENXIO;

	hook->address = address;
	hook->ops.func = dispatch;
	if (address)
		err = ftrace_set_filter_ip(&hook->ops, address, false, true);
	if (!err)
		err = register_ftrace_function(&hook->ops);
	if (err) {
		pr_err("cannot hook %s: %d\n", hook->function, err);
		ftrace_free_filter(&hook->ops);
		return err;
	}
	hook->installed = true;
	return 0;
}

static void uninstall(struct hook *hook)
{
	if (!hook->installed)
		return;
	unregister_ftrace_function(&hook->ops);
	ftrace_free_filter(&hook->ops);
}

int hooks_install(void)
{
	int err = find_symbol_lookup();

	for (int i = 0; i < ARRAY_SIZE(hooks) && !err; i++)
		err = install(&hooks[i]);
	if (!err && extra_hook) {
		extra.function = extra_hook;
		err = install(&extra);
	}
	if (err)
		hooks_remove();
	return err;
}

void hooks_remove(void)
{
	uninstall(&extra);
	for (int i = 0; i < ARRAY_SIZE(hooks); i++)
		uninstall(&hooks[i]);
}
