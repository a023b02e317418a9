// SPDX-License-Identifier: GPL-2.0
/*
 * Every exception return clears the exclusive monitor, so a stepped STXR never
 * succeeds. Exclusives are emulated instead: the store is a compare-and-swap
 * against what the load saw.
 */

#include <linux/bitfield.h>
#include <linux/mm.h>
#include <linux/pagemap.h>
#include <linux/sched/signal.h>

#include "fakecs.h"

#define INSN_RT		GENMASK(4, 0)
#define INSN_RN		GENMASK(9, 5)
#define INSN_RT2	GENMASK(14, 10)
#define INSN_RS		GENMASK(20, 16)
#define INSN_PAIR	BIT(21)
#define INSN_LOAD	BIT(22)
#define INSN_SIZE	GENMASK(31, 30)

struct monitor {
	pid_t pid;
	u64 address;
	u128 value;
};

/*
 * By task rather than by CPU, so that a migration causes no retry and every run
 * of a program executes the same instructions. A collision only causes a retry.
 */
static struct monitor monitors[256];
static DEFINE_RAW_SPINLOCK(monitor_lock);

static struct monitor *current_monitor(void)
{
	return &monitors[current->pid % ARRAY_SIZE(monitors)];
}

static bool is_exclusive(u32 insn)
{
	/* The pair encodings with a size below 32 bits are CASP. */
	return (insn & 0x3f800000) == 0x08000000 &&
	       (!(insn & INSN_PAIR) || FIELD_GET(INSN_SIZE, insn) >= 2);
}

static unsigned int register_bits(u32 insn)
{
	return 8 << FIELD_GET(INSN_SIZE, insn);
}

static unsigned int access_size(u32 insn)
{
	return register_bits(insn) / 8 * (insn & INSN_PAIR ? 2 : 1);
}

static u64 access_address(struct pt_regs *regs, u32 insn)
{
	unsigned int base = FIELD_GET(INSN_RN, insn);

	return untagged_addr(base == 31 ? regs->sp : regs->regs[base]);
}

static enum exclusive_result load(struct pt_regs *regs, u32 insn, u64 address)
{
	unsigned int bits = register_bits(insn);
	u128 value = 0;

	/* On failure the real instruction takes the real fault. */
	if (copy_from_user_nofault(&value, (void __user *)address,
				   access_size(insn)))
		return EXCLUSIVE_NOT_EMULATED;

	*current_monitor() = (struct monitor) { current->pid, address, value };
	pt_regs_write_reg(regs, FIELD_GET(INSN_RT, insn),
			  value & GENMASK_ULL(bits - 1, 0));
	if (insn & INSN_PAIR)
		pt_regs_write_reg(regs, FIELD_GET(INSN_RT2, insn),
				  bits == 64 ? value >> 64 : value >> 32);
	return EXCLUSIVE_EMULATED;
}

static u128 value_to_store(struct pt_regs *regs, u32 insn)
{
	u64 low = pt_regs_read_reg(regs, FIELD_GET(INSN_RT, insn));
	u128 high = pt_regs_read_reg(regs, FIELD_GET(INSN_RT2, insn));

	if (!(insn & INSN_PAIR))
		return low;
	return register_bits(insn) == 64 ? high << 64 | low :
					   high << 32 | (u32)low;
}

static bool compare_and_swap(void *at, unsigned int size, u128 old, u128 new)
{
	switch (size) {
	case 1:
		return cmpxchg((u8 *)at, (u8)old, (u8)new) == old;
	case 2:
		return cmpxchg((u16 *)at, (u16)old, (u16)new) == old;
	case 4:
		return cmpxchg((u32 *)at, (u32)old, (u32)new) == old;
	case 8:
		return cmpxchg((u64 *)at, (u64)old, (u64)new) == old;
	default:
		return cmpxchg128((u128 *)at, old, new) == old;
	}
}

static enum exclusive_result store(struct pt_regs *regs, u32 insn, u64 address)
{
	struct monitor *monitor = current_monitor();
	bool stored = false;
	struct page *page;

	if (monitor->pid == current->pid && monitor->address == address) {
		if (!get_user_page_fast_only(address, FOLL_WRITE, &page))
			return EXCLUSIVE_NOT_WRITABLE;
		stored = compare_and_swap(page_address(page) +
					  offset_in_page(address),
					  access_size(insn), monitor->value,
					  value_to_store(regs, insn));
		put_page(page);
	}
	monitor->pid = 0;
	pt_regs_write_reg(regs, FIELD_GET(INSN_RS, insn), !stored);
	return EXCLUSIVE_EMULATED;
}

/* Does not advance the pc. */
enum exclusive_result exclusive_emulate(struct pt_regs *regs, u32 insn)
{
	u64 address;

	if (!is_exclusive(insn))
		return EXCLUSIVE_NOT_EMULATED;
	address = access_address(regs, insn);
	if (!IS_ALIGNED(address, access_size(insn)))
		return EXCLUSIVE_NOT_EMULATED;

	guard(raw_spinlock)(&monitor_lock);
	return insn & INSN_LOAD ? load(regs, insn, address) :
				  store(regs, insn, address);
}

void exclusive_clear(void)
{
	guard(raw_spinlock)(&monitor_lock);
	current_monitor()->pid = 0;
}

/*
 * The page fault of an emulated store. It may sleep, so it runs in place of
 * do_el0_softstep() and not inside the hook.
 */
void exclusive_fault_in(unsigned long esr, struct pt_regs *regs)
{
	u64 address = access_address(regs, fetch_instruction(regs->pc));

	if (fault_in_safe_writeable((char __user *)address, 1))
		force_sig(SIGSEGV);
}
