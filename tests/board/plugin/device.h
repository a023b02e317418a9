// SPDX-License-Identifier: GPL-2.0-or-later
// What all CoreSight components have: a page of registers, an identity, a software lock, claim tags and a trace bus.

#pragma once
#include "common.h"

enum { AUTHSTATUS = 0xfb8, DEVARCH = 0xfbc, DEVID = 0xfc8 };
// These are values of DEVTYPE.
enum { TYPE_FUNNEL = 0x12, TYPE_CPU_TRACER = 0x13, TYPE_BUFFER = 0x21, TYPE_FIFO = 0x32 };

// A place says where a device's registers are, which input its trace goes to, and which CPU it traces.
struct place {
    uint64_t address, next;
    unsigned port, cpu;
};

// A burst is some trace from one source.
struct burst {
    unsigned trace_id;
    const uint8_t *bytes;
    size_t size;
};

struct device;

// A model is what one kind of device does. A device with no `read` or `write` just keeps what is written.
struct model {
    uint32_t part, type;
    uint32_t (*read)(struct device *, unsigned offset);
    void (*write)(struct device *, unsigned offset, uint32_t value);
    // This takes trace at an input port. One lock covers it and the registers of all devices that have it.
    void (*receive)(struct device *, unsigned port, struct burst);
};

// Each kind's own state starts with this.
struct device {
    const struct model *model;
    uint32_t words[PAGE_SIZE / sizeof(uint32_t)];
    struct place place;
    struct device *next, *older;
    bool is_locked;
    uint32_t claims;
    struct memory_region region;
};

#define REGISTER(device, offset) ((device)->words[(offset) / sizeof(uint32_t)])
#define REGISTER64(device, offset) (REGISTER(device, offset) | (uint64_t)REGISTER(device, (offset) + 4) << 32)

// Allocates `size` bytes that start with a device, and maps its registers if the place has an address.
void *device_create(size_t size, const struct model *, const struct place *);
uint32_t device_read(struct device *, unsigned offset);
void device_write(struct device *, unsigned offset, uint32_t value);

// A source sends its trace with the first, and a link passes it on with the second.
void device_send(struct device *, struct burst);
void device_forward(struct device *, struct burst);

void etm4_create(const struct place *);
void etm4_4_create(const struct place *);
void basic_etm4_create(const struct place *);
void ete_create(const struct place *);
void etm3_create(const struct place *);
void funnel_create(const struct place *);
void etf_create(const struct place *);
void etr_create(const struct place *);
void etb_create(const struct place *);
void control_create(const struct place *);
