// SPDX-License-Identifier: GPL-2.0-or-later
// A frame has 15 slots. An even slot holds an ID or seven bits of data, and the last byte has a bit for each such slot.

#include "formatter.h"
#include "habits.h"

enum { SLOTS = FRAME_SIZE - 1, PADDING_ID = 0 };
// A Juno repeats the ID this often. Without that, a buffer that has wrapped would belong to no source.
enum { FRAMES_BETWEEN_IDS = 8 };

static void store_finished(struct formatter *formatter)
{
    formatter->store(formatter->sink, formatter->frames, formatter->finished);
    formatter->finished = 0;
}

static void next_slot(struct formatter *formatter)
{
    if (++formatter->slot < SLOTS)
        return;
    formatter->slot = 0;
    formatter->frames_since_id++;
    formatter->finished += FRAME_SIZE;
    if (formatter->finished == sizeof formatter->frames)
        store_finished(formatter);
}

static uint8_t *current_frame(struct formatter *formatter)
{
    uint8_t *frame = formatter->frames + formatter->finished;

    if (formatter->slot == 0)
        frame[SLOTS] = 0;
    return frame;
}

static void put_byte(struct formatter *formatter, uint8_t byte)
{
    uint8_t *frame = current_frame(formatter);

    if (formatter->slot % 2) {
        frame[formatter->slot] = byte;
    } else {
        frame[formatter->slot] = byte & ~1;
        frame[SLOTS] |= (byte & 1) << formatter->slot / 2;
    }
    next_slot(formatter);
}

// An ID needs an even slot. From an odd one, it swaps with the last byte and says that it applies after that byte.
static void put_id(struct formatter *formatter, unsigned trace_id)
{
    uint8_t *frame = current_frame(formatter);
    unsigned even = formatter->slot & ~1;

    if (formatter->slot % 2) {
        frame[formatter->slot] = frame[even] | (frame[SLOTS] >> even / 2 & 1);
        frame[SLOTS] |= 1 << even / 2;
    }
    frame[even] = trace_id << 1 | 1;
    formatter->trace_id = trace_id;
    formatter->frames_since_id = 0;
    next_slot(formatter);
}

void formatter_reset(struct formatter *formatter)
{
    formatter->trace_id = PADDING_ID;
    formatter->has_mixed_sources = false;
    formatter->finished = 0;
    formatter->slot = 0;
}

void formatter_add(struct formatter *formatter, struct burst burst)
{
    if (formatter->trace_id != burst.trace_id) {
        formatter->has_mixed_sources |= formatter->trace_id != PADDING_ID;
        put_id(formatter, burst.trace_id);
    }
    for (size_t i = 0; i < burst.size; i++) {
        if (formatter->frames_since_id >= FRAMES_BETWEEN_IDS)
            put_id(formatter, burst.trace_id);
        put_byte(formatter, burst.bytes[i]);
    }
}

void formatter_flush(struct formatter *formatter)
{
    // perf drops the rest of a chunk's last frame if its decoder pauses there, so that frame is padding alone.
    for (int frames = formatter->slot ? 2 : formatter->trace_id != PADDING_ID; frames > 0; frames--) {
        put_id(formatter, PADDING_ID);
        while (formatter->slot)
            put_byte(formatter, 0);
    }
    store_finished(formatter);

    struct feed *feed = take_feed();
    if (feed) {
        formatter->store(formatter->sink, feed->frames, feed->size);
        formatter->trace_id = PADDING_ID;
        free(feed);
    }
}
