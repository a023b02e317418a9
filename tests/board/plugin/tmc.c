// SPDX-License-Identifier: GPL-2.0-or-later
// The Trace Memory Controller of CoreSight SoC-400. As an ETF it has its own RAM, and can pass trace on instead. As an
// ETR it writes to the guest's memory, flat or through a table of pages.

#include "formatter.h"
#include "habits.h"

enum { TMC_PART = 0xbb961, ETF_SIZE = 64 << 10 };
enum {
    RSZ = 0x004, STS = 0x00c, RRD = 0x010, RRP = 0x014, RWP = 0x018, CTL = 0x020, MODE = 0x028, RRPHI = 0x038,
    RWPHI = 0x03c, AXICTL = 0x110, DBA = 0x118, FFSR = 0x300, FFCR = 0x304,
};
enum { STS_FULL = BIT(0), STS_READY = BIT(2), STS_FORMATTER_EMPTY = BIT(3), STS_EMPTY = BIT(4) };
enum { CTL_CAPTURE = BIT(0), MODE_HARDWARE_FIFO = 2, AXICTL_SCATTER_GATHER = BIT(7), FFSR_STOPPED = BIT(1) };
enum { FFCR_FLUSH = BIT(6), FFCR_STOP_ON_FLUSH = BIT(12) };
enum { DEVID_ETR = 1 << 6, DEVID_ETF = 2 << 6, DEVID_64_BIT_MEMORY = 3 << 8, AUTHSTATUS_NON_SECURE = 0x33 };
// An entry of the table has a page's number above its type.
enum { ENTRY_TYPE_MASK = 3, ENTRY_LINK = 3, ENTRY_PAGE_SHIFT = 4 };
#define RRD_EMPTY 0xffffffff

struct tmc {
    struct device device;
    struct formatter formatter;
    uint8_t *ram;    // Only an ETF has this.
    uint64_t *pages; // An ETR with a table has the address of each page here.
    uint32_t size, read_offset, write_offset;
    bool is_running, is_full, has_unread;
    bool was_copied; // The driver has asked where the trace ends, which it does only to copy it.
};

static uint64_t address_of(const struct tmc *tmc, uint32_t offset)
{
    if (tmc->ram)
        return offset;
    if (tmc->pages)
        return tmc->pages[offset / PAGE_SIZE] + offset % PAGE_SIZE;
    return REGISTER64(&tmc->device, DBA) + offset;
}

static void store(void *sink, const uint8_t *frames, size_t size)
{
    struct tmc *tmc = sink;

    while (size) {
        size_t room = PAGE_SIZE - tmc->write_offset % PAGE_SIZE, length = size < room ? size : room;

        if (tmc->ram)
            memcpy(tmc->ram + tmc->write_offset, frames, length);
        else
            cpu_physical_memory_rw(address_of(tmc, tmc->write_offset), (void *)frames, length, true);
        frames += length;
        size -= length;
        tmc->has_unread = true;
        tmc->write_offset += length;
        if (tmc->write_offset >= tmc->size) {
            tmc->write_offset = 0;
            tmc->is_full = true;
        }
        if (tmc->is_full)
            tmc->read_offset = tmc->write_offset;
    }
}

static bool passes_trace_on(const struct tmc *tmc)
{
    return REGISTER(&tmc->device, MODE) == MODE_HARDWARE_FIFO;
}

static void receive(struct device *device, UNUSED unsigned port, struct burst burst)
{
    struct tmc *tmc = (struct tmc *)device;

    if (!tmc->is_running)
        return;
    if (passes_trace_on(tmc))
        device_forward(device, burst);
    else
        formatter_add(&tmc->formatter, burst);
}

static void read_page_table(struct tmc *tmc)
{
    uint64_t cursor = REGISTER64(&tmc->device, DBA);
    unsigned count = tmc->size / PAGE_SIZE;

    tmc->pages = allocate(count * sizeof *tmc->pages);
    for (unsigned page = 0; page < count;) {
        uint32_t entry;

        cpu_physical_memory_rw(cursor, &entry, sizeof entry, false);
        uint64_t address = (uint64_t)(entry >> ENTRY_PAGE_SHIFT) * PAGE_SIZE;
        if ((entry & ENTRY_TYPE_MASK) == ENTRY_LINK) {
            cursor = address;
        } else {
            tmc->pages[page++] = address;
            cursor += sizeof entry;
        }
    }
}

static void empty(struct tmc *tmc)
{
    tmc->read_offset = tmc->write_offset = 0;
    tmc->is_full = tmc->has_unread = false;
}

static void start(struct tmc *tmc)
{
    // Only a copy leaves the driver's sink stopped, so trace that a race has skipped can never come late.
    bool may_go_stale = tmc->formatter.has_mixed_sources && tmc->was_copied;

    formatter_reset(&tmc->formatter);
    tmc->was_copied = false;
    if (may_go_stale && fault_is_due(STALE_COPY))
        return;
    free(tmc->pages);
    tmc->pages = NULL;
    tmc->size = REGISTER(&tmc->device, RSZ) * sizeof(uint32_t);
    if (!tmc->ram && REGISTER(&tmc->device, AXICTL) & AXICTL_SCATTER_GATHER)
        read_page_table(tmc);
    empty(tmc);
    tmc->is_running = true;
}

static void flush(struct tmc *tmc)
{
    if (!tmc->is_running || passes_trace_on(tmc))
        return;
    formatter_flush(&tmc->formatter);
    if (tmc->formatter.has_mixed_sources && fault_is_due(SKIPPED_COPY))
        empty(tmc);
}

static uint32_t read_ram(struct tmc *tmc)
{
    uint32_t word = RRD_EMPTY;

    if (tmc->ram && !tmc->is_running && tmc->has_unread) {
        memcpy(&word, tmc->ram + tmc->read_offset, sizeof word);
        tmc->read_offset = (tmc->read_offset + sizeof word) % tmc->size;
        tmc->has_unread = tmc->read_offset != tmc->write_offset;
    }
    return word;
}

static uint32_t read_register(struct device *device, unsigned offset)
{
    struct tmc *tmc = (struct tmc *)device;

    tmc->was_copied |= offset == RWP;
    switch (offset) {
    case STS: return (tmc->is_full ? STS_FULL : 0) | (tmc->is_running ? 0 : STS_READY | STS_FORMATTER_EMPTY | STS_EMPTY);
    case FFSR: return tmc->is_running ? 0 : FFSR_STOPPED;
    case RRD: return read_ram(tmc);
    case RRP: return address_of(tmc, tmc->read_offset);
    case RWP: return address_of(tmc, tmc->write_offset);
    case RRPHI: return address_of(tmc, tmc->read_offset) >> 32;
    case RWPHI: return address_of(tmc, tmc->write_offset) >> 32;
    default: return REGISTER(device, offset);
    }
}

static void write_register(struct device *device, unsigned offset, uint32_t value)
{
    struct tmc *tmc = (struct tmc *)device;

    switch (offset) {
    case RSZ:
        if (tmc->ram)
            return;
        break;
    case RRP:
        if (tmc->ram)
            tmc->read_offset = (value & -sizeof(uint32_t)) % tmc->size;
        break;
    case CTL:
        if (!(value & CTL_CAPTURE))
            tmc->is_running = false;
        else if (!(REGISTER(device, CTL) & CTL_CAPTURE))
            start(tmc);
        break;
    case FFCR:
        if (value & FFCR_FLUSH) {
            flush(tmc);
            if (value & FFCR_STOP_ON_FLUSH)
                tmc->is_running = false;
        }
        value &= ~FFCR_FLUSH;
        break;
    }
    REGISTER(device, offset) = value;
}

static struct tmc *create(const struct model *model, uint32_t configuration, const struct place *place)
{
    struct tmc *tmc = device_create(sizeof *tmc, model, place);

    tmc->formatter.store = store;
    tmc->formatter.sink = tmc;
    REGISTER(&tmc->device, DEVID) = configuration | DEVID_64_BIT_MEMORY;
    REGISTER(&tmc->device, AUTHSTATUS) = AUTHSTATUS_NON_SECURE;
    return tmc;
}

void etf_create(const struct place *place)
{
    static const struct model model = {TMC_PART, TYPE_FIFO, read_register, write_register, receive};
    struct tmc *etf = create(&model, DEVID_ETF, place);

    etf->size = ETF_SIZE;
    etf->ram = allocate(ETF_SIZE);
    REGISTER(&etf->device, RSZ) = ETF_SIZE / sizeof(uint32_t);
}

void etr_create(const struct place *place)
{
    static const struct model model = {TMC_PART, TYPE_BUFFER, read_register, write_register, receive};

    create(&model, DEVID_ETR, place);
}
