// SPDX-License-Identifier: GPL-2.0-or-later
// The registers of a Cortex-A7's ETMv3.5, for an Armv7 kernel. It traces nothing: tests feed frames to its sink.

#include "device.h"
#include "habits.h"

enum { ETM3_PART = 0xbb956 };
enum { ETMCR = 0x000, ETMCCR = 0x004, ETMSR = 0x010, ETMIDR = 0x1e4, ETMCCER = 0x1e8 };
enum { ETMCR_PROGRAMMING = BIT(10), ETMSR_PROGRAMMING = BIT(1) };
#define CORTEX_A7_ETMCCR 0x8d294024
#define CORTEX_A7_ETMCCER 0x344008f2
#define CORTEX_A7_ETMIDR 0x410cf250
#define CORTEX_A15_ETMIDR 0x411cf312

static uint32_t read_register(struct device *etm, unsigned offset)
{
    switch (offset) {
    case ETMCCR: return CORTEX_A7_ETMCCR;
    case ETMCCER: return CORTEX_A7_ETMCCER;
    case ETMIDR: return habit(PTM) ? CORTEX_A15_ETMIDR : CORTEX_A7_ETMIDR;
    case ETMSR: return REGISTER(etm, ETMCR) & ETMCR_PROGRAMMING ? ETMSR_PROGRAMMING : 0;
    default: return REGISTER(etm, offset);
    }
}

void etm3_create(const struct place *place)
{
    static const struct model model = {.part = ETM3_PART, .type = TYPE_CPU_TRACER, .read = read_register};

    device_create(sizeof(struct device), &model, place);
}
