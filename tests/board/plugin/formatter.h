// SPDX-License-Identifier: GPL-2.0-or-later
// The formatter, which packs the trace of several sources into a sink's 16-byte frames.

#pragma once
#include "device.h"

enum { FRAME_SIZE = 16 };

struct formatter {
    // The formatter calls this with whole frames.
    void (*store)(void *sink, const uint8_t *frames, size_t size);
    void *sink;

    unsigned trace_id, frames_since_id;
    bool has_mixed_sources;
    // The frames gather here, so that a sink in the guest's memory is written in large pieces.
    uint8_t frames[64 * FRAME_SIZE];
    size_t finished; // The current frame starts at this offset.
    unsigned slot;   // This many of its bytes are filled.
};

void formatter_reset(struct formatter *);
void formatter_add(struct formatter *, struct burst);
// Pads the last frame and stores all that is held, and then any frames that the guest has fed to the board.
void formatter_flush(struct formatter *);
