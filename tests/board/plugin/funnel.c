// SPDX-License-Identifier: GPL-2.0-or-later
// A funnel, which merges the trace from those of its inputs that are enabled.

#include "device.h"

enum { FUNNEL_PART = 0xbb908, FUNCTL = 0x000 };

static void receive(struct device *funnel, unsigned port, struct burst burst)
{
    if (REGISTER(funnel, FUNCTL) & BIT(port))
        device_forward(funnel, burst);
}

void funnel_create(const struct place *place)
{
    static const struct model model = {.part = FUNNEL_PART, .type = TYPE_FUNNEL, .receive = receive};

    device_create(sizeof(struct device), &model, place);
}
