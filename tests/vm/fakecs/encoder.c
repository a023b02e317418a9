// SPDX-License-Identifier: GPL-2.0
/* Turns executed A64 instructions and exceptions into ETMv4 packets. */

#include <linux/sched.h>
#include <asm/sysreg.h>

#include "fakecs.h"

#define SYNC_PERIOD			4096
#define CYCLE_THRESHOLD			100
#define ASYNC_ZEROS			11

#define PACKET_TRACE_INFO		0x01
#define PACKET_TIMESTAMP		0x02
#define PACKET_TIMESTAMP_WITH_CYCLES	0x03
#define PACKET_TRACE_ON			0x04
#define PACKET_EXCEPTION		0x06
#define PACKET_CYCLE_COUNT		0x0e
#define PACKET_ASYNC_END		0x80
#define PACKET_ADDRESS_WITH_CONTEXT	0x85
#define PACKET_LONG_ADDRESS		0x9d
#define PACKET_ATOM_N			0xf6
#define PACKET_ATOM_E			0xf7

#define TRACE_INFO_HAS_INFO		BIT(0)
#define TRACE_INFO_HAS_THRESHOLD	BIT(3)
#define INFO_CYCLE_COUNTS		BIT(0)
#define EXCEPTION_HAS_ADDRESS		BIT(0)
#define CONTEXT_EL1			BIT(0)
#define CONTEXT_AARCH64			BIT(4)
#define CONTEXT_NON_SECURE		BIT(5)
#define CONTEXT_HAS_ID			BIT(7)
#define CONTINUED			BIT(7)

static void put(struct encoder *encoder, u8 byte)
{
	formatter_put(&encoder->output, byte);
	encoder->bytes_since_sync++;
}

static void put_address(struct encoder *encoder, u8 header, u64 address)
{
	put(encoder, header);
	put(encoder, address >> 2 & 0x7f);
	put(encoder, address >> 9 & 0x7f);
	for (int shift = 16; shift < 64; shift += 8)
		put(encoder, address >> shift);
}

static void put_count(struct encoder *encoder, unsigned int count)
{
	for (; count >= CONTINUED; count >>= 7)
		put(encoder, CONTINUED | count);
	put(encoder, count);
}

void encode_timestamp(struct encoder *encoder)
{
	u64 time;

	if (!encoder->timestamps)
		return;
	time = read_sysreg(cntvct_el0);
	put(encoder, encoder->cycle_counts ? PACKET_TIMESTAMP_WITH_CYCLES :
					     PACKET_TIMESTAMP);
	for (int shift = 0; shift < 56; shift += 7)
		put(encoder, CONTINUED | time >> shift);
	put(encoder, time >> 56);
	if (encoder->cycle_counts)
		put_count(encoder, encoder->cycles);
}

/* All that a decoder needs in order to start at @pc. */
static void put_position(struct encoder *encoder, u64 pc)
{
	u8 context = CONTEXT_AARCH64 | CONTEXT_NON_SECURE;

	if ((s64)pc < 0)
		context |= CONTEXT_EL1;
	encoder->return_count = 0;
	put_address(encoder, PACKET_ADDRESS_WITH_CONTEXT, pc);
	if (encoder->context_ids) {
		put(encoder, context | CONTEXT_HAS_ID);
		for (int shift = 0; shift < 32; shift += 8)
			put(encoder, task_pid_nr(current) >> shift);
	} else {
		put(encoder, context);
	}
	encode_timestamp(encoder);
}

void encode_sync(struct encoder *encoder)
{
	encoder->bytes_since_sync = 0;
	for (int i = 0; i < ASYNC_ZEROS; i++)
		put(encoder, 0);
	put(encoder, PACKET_ASYNC_END);

	put(encoder, PACKET_TRACE_INFO);
	if (encoder->cycle_counts) {
		put(encoder, TRACE_INFO_HAS_INFO | TRACE_INFO_HAS_THRESHOLD);
		put(encoder, INFO_CYCLE_COUNTS);
		put_count(encoder, CYCLE_THRESHOLD);
	} else {
		put(encoder, TRACE_INFO_HAS_INFO);
		put(encoder, 0);
	}
}

static bool sync_is_due(const struct encoder *encoder)
{
	return encoder->bytes_since_sync >= SYNC_PERIOD;
}

void encode_trace_on(struct encoder *encoder, u64 pc)
{
	if (sync_is_due(encoder))
		encode_sync(encoder);
	put(encoder, PACKET_TRACE_ON);
	put_position(encoder, pc);
}

/* B, BL and ISB, which is traced like a branch. */
static bool is_always_taken(u32 insn)
{
	return (insn & 0x7c000000) == 0x14000000 ||
	       (insn & 0xfffff0ff) == 0xd50330df;
}

/* B.cond, BC.cond, CBZ, CBNZ, TBZ and TBNZ. */
static bool is_conditional(u32 insn)
{
	return (insn & 0xff000000) == 0x54000000 ||
	       (insn & 0x7c000000) == 0x34000000;
}

/* BR, BLR and RET, with or without pointer authentication. */
static bool is_indirect(u32 insn)
{
	return (insn & 0xfe000000) == 0xd6000000;
}

/* BL and BLR, with or without pointer authentication. */
static bool is_call(u32 insn)
{
	return (insn & 0xfc000000) == 0x94000000 ||
	       (insn & 0xfee00000) == 0xd6200000;
}

static void push_return(struct encoder *encoder, u64 address)
{
	if (encoder->return_count == RETURN_STACK_DEPTH)
		memmove(encoder->returns, encoder->returns + 1,
			--encoder->return_count * sizeof(address));
	encoder->returns[encoder->return_count++] = address;
}

/* Returns whether the return stack stands in for the address of @target. */
static bool pop_return(struct encoder *encoder, u64 target)
{
	if (!encoder->return_count ||
	    encoder->returns[encoder->return_count - 1] != target)
		return false;
	encoder->return_count--;
	return true;
}

/* Every instruction takes one cycle. */
void encode_instruction(struct encoder *encoder, u32 insn, u64 pc, u64 next)
{
	bool needs_address = false, predicted;

	encoder->cycles++;
	if (is_always_taken(insn)) {
		put(encoder, PACKET_ATOM_E);
	} else if (is_conditional(insn)) {
		put(encoder, next == pc + 4 ? PACKET_ATOM_N : PACKET_ATOM_E);
	} else if (is_indirect(insn)) {
		put(encoder, PACKET_ATOM_E);
		needs_address = true;
	} else {
		return;
	}

	if (encoder->cycle_counts && encoder->cycles >= CYCLE_THRESHOLD) {
		put(encoder, PACKET_CYCLE_COUNT);
		put_count(encoder, encoder->cycles - CYCLE_THRESHOLD);
		encoder->cycles = 0;
	}
	predicted = needs_address && pop_return(encoder, next);
	if (needs_address && !predicted)
		put_address(encoder, PACKET_LONG_ADDRESS, next);
	if (encoder->return_stack && is_call(insn))
		push_return(encoder, pc + 4);

	/* Only after an atom has the decoder caught up with execution. */
	if (sync_is_due(encoder) && !predicted) {
		encode_sync(encoder);
		put_position(encoder, next);
	}
}

void encode_exception(struct encoder *encoder, enum etm_exception type,
		      u64 return_address)
{
	put(encoder, PACKET_EXCEPTION);
	put(encoder, type << 1 | EXCEPTION_HAS_ADDRESS);
	put_address(encoder, PACKET_LONG_ADDRESS, return_address);
	encode_timestamp(encoder);
}

/*
 * The kernel cannot be stepped. But it has just run the function at @pc, and
 * surely followed each branch up to the first that has a choice. That much is
 * traced, from the code as it is now.
 */
void encode_kernel_entry(struct encoder *encoder, u64 pc)
{
	encode_trace_on(encoder, pc);
	for (;;) {
		u32 insn = *(u32 *)pc;
		u64 next = pc + 4;

		if (is_conditional(insn) || is_indirect(insn))
			return;
		if ((insn & 0x7c000000) == 0x14000000)
			next = pc + 4 * (s64)sign_extend32(insn, 25);
		encode_instruction(encoder, insn, pc, next);
		pc = next;
	}
}
