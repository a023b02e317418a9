// SPDX-License-Identifier: GPL-2.0-or-later
// The registers that all components share, and the bus between them.

#include <pthread.h>

#include "device.h"
#include "habits.h"

enum { CLAIMSET = 0xfa0, CLAIMCLR = 0xfa4, LAR = 0xfb0, LSR = 0xfb4, DEVTYPE = 0xfcc, PIDR0 = 0xfe0, CIDR0 = 0xff0 };
enum { LSR_HAS_LOCK = BIT(0), LSR_IS_LOCKED = BIT(1) };
enum { ALL_CLAIMS = 0xf, EXTERNAL_CLAIM = BIT(0) };
#define UNLOCK_KEY 0xc5acce55
#define CORESIGHT_CIDR 0xb105900d

static pthread_mutex_t bus_lock = PTHREAD_MUTEX_INITIALIZER;
static struct device *newest;

uint32_t device_read(struct device *device, unsigned offset)
{
    switch (offset) {
    case CLAIMSET:
        return ALL_CLAIMS;
    case CLAIMCLR:
        if (device->model->type == TYPE_BUFFER && !device->claims && fault_is_due(CLAIMED_SINK))
            return EXTERNAL_CLAIM;
        return device->claims;
    case LSR:
        return LSR_HAS_LOCK | (device->is_locked ? LSR_IS_LOCKED : 0);
    default:
        return device->model->read ? device->model->read(device, offset) : REGISTER(device, offset);
    }
}

void device_write(struct device *device, unsigned offset, uint32_t value)
{
    if (offset == LAR)
        device->is_locked = value != UNLOCK_KEY;
    if (device->is_locked || offset > CLAIMCLR)
        return;

    if (offset == CLAIMSET)
        device->claims |= value & ALL_CLAIMS;
    else if (offset == CLAIMCLR)
        device->claims &= ~value;
    else if (device->model->write)
        device->model->write(device, offset, value);
    else
        REGISTER(device, offset) = value;
}

static void lock_if_on_bus(const struct device *device)
{
    if (device->model->receive)
        pthread_mutex_lock(&bus_lock);
}

static void unlock_if_on_bus(const struct device *device)
{
    if (device->model->receive)
        pthread_mutex_unlock(&bus_lock);
}

static uint64_t mmio_read(void *device, uint64_t offset, UNUSED unsigned size)
{
    lock_if_on_bus(device);
    uint32_t value = device_read(device, offset);
    unlock_if_on_bus(device);
    return value;
}

static void mmio_write(void *device, uint64_t offset, uint64_t value, UNUSED unsigned size)
{
    lock_if_on_bus(device);
    device_write(device, offset, value);
    unlock_if_on_bus(device);
}

void *device_create(size_t size, const struct model *model, const struct place *place)
{
    // QEMU splits the driver's 64-bit accesses.
    static const struct mmio_callbacks callbacks = {
        .read = mmio_read, .write = mmio_write, .accepted = {.least = 4, .most = 8}, .handled = {.least = 4, .most = 4},
    };
    struct device *device = allocate(size);

    device->model = model;
    device->place = *place;
    REGISTER(device, DEVTYPE) = model->type;
    for (int byte = 0; byte < 4; byte++) {
        REGISTER(device, PIDR0 + 4 * byte) = (uint8_t)(model->part >> 8 * byte);
        REGISTER(device, CIDR0 + 4 * byte) = (uint8_t)(CORESIGHT_CIDR >> 8 * byte);
    }
    if (!place->address)
        return device;

    for (struct device *other = newest; other; other = other->older)
        if (other->place.address == place->next)
            device->next = other;
    device->older = newest;
    newest = device;
    device->is_locked = true;
    memory_region_init_io(&device->region, NULL, &callbacks, device, "coresight", PAGE_SIZE);
    memory_region_add_subregion(get_system_memory(), place->address, &device->region);
    return device;
}

void device_forward(struct device *device, struct burst burst)
{
    if (device->next)
        device->next->model->receive(device->next, device->place.port, burst);
}

void device_send(struct device *device, struct burst burst)
{
    pthread_mutex_lock(&bus_lock);
    device_forward(device, burst);
    pthread_mutex_unlock(&bus_lock);
}
