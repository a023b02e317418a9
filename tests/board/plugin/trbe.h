// SPDX-License-Identifier: GPL-2.0-or-later
// A Trace Buffer Extension in fill mode, the only one that Linux uses. Only its CPU's thread touches it.

#pragma once
#include "tracer.h"

struct trbe *trbe_create(struct tracer *);
void trbe_receive(struct trbe *, const uint8_t *bytes, size_t size);
