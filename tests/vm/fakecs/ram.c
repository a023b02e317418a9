// SPDX-License-Identifier: GPL-2.0
/* The circular buffers that sinks fill. */

#include <linux/mutex.h>
#include <linux/slab.h>
#include <linux/vmalloc.h>

#include "fakecs.h"

static LIST_HEAD(rams);
static DEFINE_MUTEX(rams_lock);

/* With @shared_on, an owner's first buffer for that sink serves them all. */
struct trace_ram *ram_get(size_t size, struct sink *shared_on, pid_t owner)
{
	struct trace_ram *ram;

	guard(mutex)(&rams_lock);
	list_for_each_entry(ram, &rams, link) {
		if (shared_on && ram->sink == shared_on && ram->owner == owner) {
			ram->users++;
			return ram;
		}
	}

	ram = kzalloc(sizeof(*ram), GFP_KERNEL);
	if (!ram)
		return NULL;
	ram->bytes = vmalloc(size);
	if (!ram->bytes) {
		kfree(ram);
		return NULL;
	}
	ram->size = size;
	ram->sink = shared_on;
	ram->owner = owner;
	ram->users = 1;
	list_add(&ram->link, &rams);
	return ram;
}

void ram_put(struct trace_ram *ram)
{
	guard(mutex)(&rams_lock);
	if (!ram || --ram->users)
		return;
	list_del(&ram->link);
	vfree(ram->bytes);
	kfree(ram);
}

/* A buffer takes either frames or single bytes, so no write straddles its end. */
void ram_write(struct trace_ram *ram, const u8 *bytes, size_t length)
{
	memcpy(ram->bytes + ram->written % ram->size, bytes, length);
	ram->written += length;
}
