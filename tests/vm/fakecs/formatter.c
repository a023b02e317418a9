// SPDX-License-Identifier: GPL-2.0
/*
 * Packs one source's bytes into CoreSight frames.
 *
 * An even byte of a frame is an ID change if its bit 0 is set. Otherwise it is
 * data, whose true bit 0 is among the flags in the last byte. On an ID change,
 * the flag means that the next byte still belongs to the old ID.
 */

#include "fakecs.h"

#define ID_CHANGE(id)	((id) << 1 | 1)
#define PADDING_ID	0

void formatter_flush(struct formatter *formatter)
{
	u8 frame[FRAME_SIZE] = { ID_CHANGE(formatter->trace_id) };
	u8 *flags = &frame[FRAME_SIZE - 1];
	unsigned int count = formatter->count;

	if (!count)
		return;

	for (unsigned int at = 1; at <= count; at++) {
		u8 byte = formatter->pending[at - 1];

		if (at % 2) {
			frame[at] = byte;
		} else if (at == count && count < FRAME_PAYLOAD) {
			/* Padding can only be announced at an even byte. */
			frame[at] = ID_CHANGE(PADDING_ID);
			*flags |= BIT(at / 2);
			frame[at + 1] = byte;
		} else {
			frame[at] = byte & ~1;
			*flags |= (byte & 1) << at / 2;
		}
	}
	if (count % 2)
		frame[count + 1] = ID_CHANGE(PADDING_ID);

	sink_write(formatter->sink, frame, FRAME_SIZE);
	formatter->count = 0;
}

void formatter_put(struct formatter *formatter, u8 byte)
{
	if (formatter->sink->raw) {
		sink_write(formatter->sink, &byte, 1);
		return;
	}
	formatter->pending[formatter->count++] = byte;
	if (formatter->count == FRAME_PAYLOAD)
		formatter_flush(formatter);
}
