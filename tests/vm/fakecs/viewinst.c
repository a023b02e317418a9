// SPDX-License-Identifier: GPL-2.0
/*
 * The ViewInst filter: only instructions within the address ranges are traced.
 *
 * Trace just ceases at the last of them, and starts again with Trace On. An
 * exception is traced if the instruction before it was, even when its return
 * address lies outside the ranges.
 */

#include "fakecs.h"

static bool is_in_view(const struct encoder *encoder, u64 pc)
{
	for (unsigned int i = 0; i < encoder->range_count; i++)
		if (pc >= encoder->ranges[i].start && pc < encoder->ranges[i].end)
			return true;
	return !encoder->range_count;
}

void view_resume(struct encoder *encoder, u64 pc)
{
	encoder->viewing = is_in_view(encoder, pc);
	if (encoder->viewing)
		encode_trace_on(encoder, pc);
}

void view_instruction(struct encoder *encoder, u32 insn, u64 pc, u64 next)
{
	/* Linux has hardware stamp as often as it can, so one follows each visit. */
	if (encoder->viewing && !is_in_view(encoder, pc))
		encode_timestamp(encoder);
	if (!encoder->viewing || !is_in_view(encoder, pc))
		view_resume(encoder, pc);
	if (encoder->viewing)
		encode_instruction(encoder, insn, pc, next);
}

void view_exception(struct encoder *encoder, enum etm_exception type,
		    u64 return_address)
{
	if (encoder->viewing)
		encode_exception(encoder, type, return_address);
	encoder->viewing = false;
}
