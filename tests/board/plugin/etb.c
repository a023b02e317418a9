// SPDX-License-Identifier: GPL-2.0-or-later
// An Embedded Trace Buffer, the sink of older chips. Its pointers count words.

#include "formatter.h"

// The driver clears the whole RAM at every start, a word at a time, so a larger one would be slow.
enum { ETB_PART = 0xbb907, ETB_WORDS = 8192 };
enum {
    RDP = 0x004, STS = 0x00c, RRD = 0x010, RRP = 0x014, RWP = 0x018, CTL = 0x020, RWD = 0x024, FFSR = 0x300, FFCR = 0x304,
};
enum { STS_FULL = BIT(0), CTL_CAPTURE = BIT(0), FFSR_STOPPED = BIT(1), FFCR_FLUSH = BIT(6), FFCR_STOP_ON_FLUSH = BIT(12) };

struct etb {
    struct device device;
    struct formatter formatter;
    uint32_t ram[ETB_WORDS];
    bool is_running;
};

// Returns the word that a pointer names, and moves the pointer on.
static uint32_t *advance(struct etb *etb, unsigned pointer)
{
    uint32_t index = REGISTER(&etb->device, pointer) % ETB_WORDS;

    REGISTER(&etb->device, pointer) = (index + 1) % ETB_WORDS;
    return &etb->ram[index];
}

static void store(void *sink, const uint8_t *frames, size_t size)
{
    struct etb *etb = sink;

    for (size_t done = 0; done < size; done += sizeof(uint32_t)) {
        memcpy(advance(etb, RWP), frames + done, sizeof(uint32_t));
        if (REGISTER(&etb->device, RWP) == 0)
            REGISTER(&etb->device, STS) = STS_FULL;
    }
}

static void receive(struct device *device, UNUSED unsigned port, struct burst burst)
{
    struct etb *etb = (struct etb *)device;

    if (etb->is_running)
        formatter_add(&etb->formatter, burst);
}

static uint32_t read_register(struct device *device, unsigned offset)
{
    struct etb *etb = (struct etb *)device;

    switch (offset) {
    case RDP: return ETB_WORDS;
    case RRD: return *advance(etb, RRP);
    case FFSR: return etb->is_running ? 0 : FFSR_STOPPED;
    default: return REGISTER(device, offset);
    }
}

static void write_register(struct device *device, unsigned offset, uint32_t value)
{
    struct etb *etb = (struct etb *)device;

    switch (offset) {
    case RWD:
        *advance(etb, RWP) = value;
        break;
    case CTL:
        etb->is_running = value & CTL_CAPTURE;
        if (etb->is_running) {
            formatter_reset(&etb->formatter);
            REGISTER(device, STS) = 0;
        }
        break;
    case FFCR:
        if (value & FFCR_FLUSH && etb->is_running) {
            formatter_flush(&etb->formatter);
            etb->is_running = !(value & FFCR_STOP_ON_FLUSH);
        }
        value &= ~FFCR_FLUSH;
        break;
    }
    REGISTER(device, offset) = value;
}

void etb_create(const struct place *place)
{
    static const struct model model = {ETB_PART, TYPE_BUFFER, read_register, write_register, receive};
    struct etb *etb = device_create(sizeof *etb, &model, place);

    etb->formatter.store = store;
    etb->formatter.sink = etb;
}
