// SPDX-License-Identifier: GPL-2.0
/*
 * Follows the current task by hardware single-step, unseen by its debugger.
 *
 * With MDSCR_EL1.SS set, a return to user mode runs one instruction and traps
 * if the saved PSTATE.SS is set, and traps at once if it is clear. Each stretch
 * of user execution starts with a trap of the second kind, which shows where
 * the kernel resumed the task.
 *
 * TIF_SINGLESTEP remains the debugger's: setting it would make system calls and
 * signals raise SIGTRAP.
 */

#include <linux/percpu.h>
#include <linux/sched/task_stack.h>
#include <asm/debug-monitors.h>

#include "fakecs.h"

struct stepper {
	struct encoder *encoder;	/* NULL when this CPU is not tracing. */
	bool in_user;			/* Between Trace On and an exception. */
	bool owes_step;			/* We cleared the debugger's PSTATE.SS. */
	u64 pc;				/* The instruction being stepped. */
	u32 insn;
};

static DEFINE_PER_CPU(struct stepper, steppers);

static bool debugger_is_stepping(void)
{
	return test_thread_flag(TIF_SINGLESTEP);
}

/* Has stepping_on_return() run before @task is next in user mode. */
static void watch_for_return(struct task_struct *task)
{
	if (!(task->flags & PF_KTHREAD))
		set_tsk_thread_flag(task, TIF_NOTIFY_RESUME);
}

static void retire(struct stepper *stepper, u64 next)
{
	/* Another thread may have paged the code in after our first try. */
	u32 insn = stepper->insn ?: fetch_instruction(stepper->pc);

	view_instruction(stepper->encoder, insn, stepper->pc, next);
}

/* Ends the stretch, and leaves PSTATE.SS as it would be without tracing. */
static void leave_user(struct stepper *stepper, enum etm_exception type)
{
	struct pt_regs *regs = current_pt_regs();

	if (stepper->in_user) {
		if (!(regs->pstate & DBG_SPSR_SS))
			retire(stepper, regs->pc);
		view_exception(stepper->encoder, type, regs->pc);
		stepper->in_user = false;
		if (!debugger_is_stepping())
			regs->pstate &= ~DBG_SPSR_SS;
	}
	if (stepper->owes_step) {
		regs->pstate |= DBG_SPSR_SS;
		stepper->owes_step = false;
	}
}

void stepping_start(struct encoder *encoder)
{
	this_cpu_write(steppers.encoder, encoder);
	watch_for_return(current);
}

void stepping_stop(void)
{
	struct stepper *stepper = this_cpu_ptr(&steppers);

	if (!stepper->encoder)
		return;
	leave_user(stepper, ETM_IRQ);
	sysreg_clear_set(mdscr_el1, DBG_MDSCR_SS, 0);
	stepper->encoder = NULL;
}

void stepping_on_exception(enum etm_exception type)
{
	struct stepper *stepper = this_cpu_ptr(&steppers);

	if (!stepper->encoder)
		return;
	leave_user(stepper, type);
	watch_for_return(current);
}

void stepping_on_system_call(u64 handler)
{
	struct encoder *encoder = this_cpu_read(steppers.encoder);

	stepping_on_exception(ETM_CALL);
	if (encoder && encoder->kernel)
		encode_kernel_entry(encoder, handler);
}

/* A CPU-wide event goes on across a switch, and so does one that is inherited. */
void stepping_on_switch(struct task_struct *next)
{
	struct stepper *stepper = this_cpu_ptr(&steppers);

	if (!stepper->encoder)
		return;
	leave_user(stepper, ETM_IRQ);
	watch_for_return(next);
}

/*
 * Signal delivery, system call restart and emulation all write PSTATE.SS for a
 * stepping debugger. Only here, after them, is it safe to borrow.
 */
void stepping_on_return(void)
{
	struct stepper *stepper = this_cpu_ptr(&steppers);
	struct pt_regs *regs = current_pt_regs();

	if (!stepper->encoder)
		return;
	leave_user(stepper, ETM_IRQ);
	/* Only A64 code can be followed. */
	if (compat_user_mode(regs) || current->tgid == stepper->encoder->spared) {
		sysreg_clear_set(mdscr_el1, DBG_MDSCR_SS, 0);
		return;
	}

	stepper->owes_step = debugger_is_stepping() &&
			     regs->pstate & DBG_SPSR_SS;
	regs->pstate &= ~DBG_SPSR_SS;
	sysreg_clear_set(mdscr_el1, 0, DBG_MDSCR_SS);
}

static enum step_verdict run_next_instruction(struct stepper *stepper,
					      struct pt_regs *regs)
{
	stepper->in_user = true;
	stepper->owes_step = false;
	stepper->pc = regs->pc;
	stepper->insn = fetch_instruction(regs->pc);
	regs->pstate |= DBG_SPSR_SS;

	/* As on hardware, a debugger's step breaks an exclusive pair. */
	if (debugger_is_stepping()) {
		exclusive_clear();
		return STEP_SWALLOW;
	}

	switch (exclusive_emulate(regs, stepper->insn)) {
	case EXCLUSIVE_EMULATED:
		regs->pc += 4;
		regs->pstate &= ~DBG_SPSR_SS;
		return STEP_SWALLOW;
	case EXCLUSIVE_NOT_WRITABLE:
		stepping_on_exception(ETM_DATA_FAULT);
		return STEP_FAULT_IN;
	default:
		return STEP_SWALLOW;
	}
}

enum step_verdict stepping_on_trap(void)
{
	struct stepper *stepper = this_cpu_ptr(&steppers);
	struct pt_regs *regs = current_pt_regs();
	bool for_debugger = debugger_is_stepping() && !stepper->owes_step;

	/* An interrupt stopped tracing and repaid the step after this trap. */
	if (regs->pstate & DBG_SPSR_SS)
		return STEP_SWALLOW;
	if (!stepper->encoder)
		return for_debugger ? STEP_DELIVER : STEP_SWALLOW;

	if (stepper->in_user)
		retire(stepper, regs->pc);
	else
		view_resume(stepper->encoder, regs->pc);

	if (!for_debugger)
		return run_next_instruction(stepper, regs);

	view_exception(stepper->encoder, ETM_INSTRUCTION_DEBUG, regs->pc);
	stepper->in_user = false;
	watch_for_return(current);
	return STEP_DELIVER;
}
