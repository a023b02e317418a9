// SPDX-License-Identifier: GPL-2.0
/*
 * ETR, ETF, ETB and TRBE. They fill a circular buffer, so the newest trace
 * survives, and copy it to perf's AUX area only when an event stops.
 *
 * They are shared by the real drivers' rules. A sink belongs to the thread that
 * opened the events. It fills the buffer of the first event to arrive, and only
 * the last to leave copies it; on an ETR, only if that buffer is its own.
 * An ETB notes where to copy to only for an event that finds it idle.
 */

#include <linux/perf_event.h>
#include <linux/sizes.h>
#include <linux/slab.h>

#include "fakecs.h"

#define ETF_SIZE	SZ_64K
#define ETR_MIN_SIZE	SZ_1M
#define BARRIER_WORD	0x7fffffff
#define SYSFS_OWNER	(-1)

/* What goes with one AUX area. */
struct sink_buffer {
	struct trace_ram *ram;	/* An ETF has its own instead. */
	void **aux_pages;
	size_t aux_size;
	bool overwrite;
	pid_t owner;
	unsigned long head;	/* Where the next copy goes. */
};

/* The start of the core's private struct etm_event_data. */
struct etm_event_head {
	struct work_struct work;
	cpumask_t cpus;
	cpumask_t cpus_with_id_reported;
	struct sink_buffer *buffer;
};

/* The core enables a path's sink just before its source, on the same CPU. */
static DEFINE_PER_CPU(struct sink *, routes);
/* Whether this CPU has kept its sink's lock since sink_update_buffer(). */
static DEFINE_PER_CPU(bool, holds_lock);

struct sink *sink_for_this_cpu(void)
{
	return this_cpu_read(routes);
}

void sink_write(struct sink *sink, const u8 *bytes, size_t length)
{
	guard(raw_spinlock_irqsave)(&sink->lock);
	if (!sink->stopped)
		ram_write(sink->ram, bytes, length);
}

static void *sink_alloc_buffer(struct coresight_device *csdev,
			       struct perf_event *event, void **pages,
			       int nr_pages, bool overwrite)
{
	struct sink_buffer *buffer = kzalloc(sizeof(*buffer), GFP_KERNEL);
	struct sink *sink = &to_fakecs(csdev)->sink;

	if (!buffer)
		return NULL;
	buffer->aux_pages = pages;
	buffer->aux_size = (size_t)nr_pages * PAGE_SIZE;
	buffer->overwrite = overwrite;
	buffer->owner = task_pid_nr(event->owner);
	if (sink->own_ram)
		return buffer;

	if (!sink->raw)
		buffer->ram = ram_get(max_t(size_t, buffer->aux_size, ETR_MIN_SIZE),
				      event->cpu < 0 ? NULL : sink, buffer->owner);
	else if (nr_pages >= 2)
		buffer->ram = ram_get(buffer->aux_size, NULL, 0);
	if (!buffer->ram) {
		kfree(buffer);
		return NULL;
	}
	return buffer;
}

static void sink_free_buffer(void *config)
{
	struct sink_buffer *buffer = config;

	ram_put(buffer->ram);
	kfree(buffer);
}

static int sink_enable(struct coresight_device *csdev, enum cs_mode mode,
		       void *handle)
{
	struct sink *sink = &to_fakecs(csdev)->sink;
	struct etm_event_head *event =
		mode == CS_MODE_PERF ? perf_get_aux(handle) : NULL;
	pid_t owner = event ? event->buffer->owner : SYSFS_OWNER;

	guard(raw_spinlock_irqsave)(&sink->lock);
	if ((csdev->refcnt && sink->owner != owner) || fault_strikes(FAULT_REFUSE))
		return -EBUSY;
	sink->owner = owner;
	if (!event) {
		csdev->refcnt++;
		return 0;
	}

	this_cpu_write(routes, sink);
	if (!csdev->refcnt || !sink->forgets_joiners)
		event->buffer->head = ((struct perf_output_handle *)handle)->head;
	if (csdev->refcnt++) {
		sink->was_shared = true;
		return 0;
	}
	sink->ram = sink->own_ram ?: event->buffer->ram;
	sink->stopped = sink->was_shared && fault_strikes(FAULT_STALE);
	sink->was_shared = false;
	if (!sink->stopped)
		sink->ram->written = 0;
	return 0;
}

static int sink_disable(struct coresight_device *csdev)
{
	struct sink *sink = &to_fakecs(csdev)->sink;
	int users;

	guard(irqsave)();
	if (!this_cpu_read(holds_lock))
		raw_spin_lock(&sink->lock);
	this_cpu_write(holds_lock, false);
	users = --csdev->refcnt;
	raw_spin_unlock(&sink->lock);
	return users ? -EBUSY : 0;
}

static u8 *aux_address(struct sink_buffer *buffer, size_t position)
{
	size_t offset = position % buffer->aux_size;

	return buffer->aux_pages[offset / PAGE_SIZE] + offset_in_page(offset);
}

static unsigned long sink_update_buffer(struct coresight_device *csdev,
					struct perf_output_handle *handle,
					void *config)
{
	struct sink *sink = &to_fakecs(csdev)->sink;
	size_t unit = sink->raw ? 1 : FRAME_SIZE;
	struct sink_buffer *buffer = config;
	struct trace_ram *ram = sink->ram;
	size_t size, lost;

	/*
	 * The real drivers drop the lock before sink_disable(), and lose trace in
	 * the races that follow. Here those occur only on request.
	 */
	raw_spin_lock(&sink->lock);
	this_cpu_write(holds_lock, true);
	if (csdev->refcnt != 1 ||
	    (sink->was_shared && fault_strikes(FAULT_SKIP_COPY)))
		return 0;
	if (buffer->ram && buffer->ram != ram) {
		if (!buffer->overwrite)
			perf_aux_output_flag(handle, PERF_AUX_FLAG_TRUNCATED);
		return 0;
	}

	if (!sink->raw) {
		feed_drain(ram);
	} else {
		perf_aux_output_flag(handle, PERF_AUX_FLAG_CORESIGHT_FORMAT_RAW);
		if (fault_strikes(FAULT_COLLIDE)) {
			perf_aux_output_flag(handle, PERF_AUX_FLAG_COLLISION);
			ram->written /= 2;
		}
	}

	/* In overwrite mode a chunk can be larger than the AUX area. */
	size = min(ram->written, ram->size);
	if (!buffer->overwrite)
		size = min(size, round_down(handle->size, unit));
	lost = ram->written - size;

	if (lost && size && !sink->raw)
		memset32((u32 *)(ram->bytes + lost % ram->size), BARRIER_WORD,
			 FRAME_SIZE / sizeof(u32));
	for (size_t done = 0; done < size; done += unit)
		memcpy(aux_address(buffer, buffer->head + done),
		       ram->bytes + (lost + done) % ram->size, unit);

	if (buffer->overwrite)
		handle->head += size;
	else if (lost)
		perf_aux_output_flag(handle, PERF_AUX_FLAG_TRUNCATED);

	/* The data must be visible before perf publishes the new head. */
	smp_wmb();
	return size;
}

/* As a link, the ETF passes trace straight on. */
static int link_enable(struct coresight_device *csdev,
		       struct coresight_connection *in,
		       struct coresight_connection *out)
{
	return 0;
}

static void link_disable(struct coresight_device *csdev,
			 struct coresight_connection *in,
			 struct coresight_connection *out)
{
}

static const struct coresight_ops_sink sink_ops = {
	.enable = sink_enable,
	.disable = sink_disable,
	.alloc_buffer = sink_alloc_buffer,
	.free_buffer = sink_free_buffer,
	.update_buffer = sink_update_buffer,
};

static const struct coresight_ops_link link_ops = {
	.enable = link_enable,
	.disable = link_disable,
};

static const struct coresight_ops etr_ops = {
	.sink_ops = &sink_ops,
};

static const struct coresight_ops etf_ops = {
	.sink_ops = &sink_ops,
	.link_ops = &link_ops,
};

void sink_describe_etr(struct fakecs_device *device, int number)
{
	snprintf(device->name, sizeof(device->name), "tmc_etr%d", number);
	raw_spin_lock_init(&device->sink.lock);
	device->desc = (struct coresight_desc) {
		.type = CORESIGHT_DEV_TYPE_SINK,
		.subtype.sink_subtype = CORESIGHT_DEV_SUBTYPE_SINK_SYSMEM,
		.ops = &etr_ops,
	};
}

void sink_describe_trbe(struct fakecs_device *device, int number)
{
	sink_describe_etr(device, number);
	snprintf(device->name, sizeof(device->name), "trbe%d", number);
	device->desc.subtype.sink_subtype = CORESIGHT_DEV_SUBTYPE_SINK_PERCPU_SYSMEM;
	device->sink.raw = true;
}

int sink_describe_etf(struct fakecs_device *device, int number)
{
	snprintf(device->name, sizeof(device->name), "tmc_etf%d", number);
	raw_spin_lock_init(&device->sink.lock);
	device->desc = (struct coresight_desc) {
		.type = CORESIGHT_DEV_TYPE_LINKSINK,
		.subtype.sink_subtype = CORESIGHT_DEV_SUBTYPE_SINK_BUFFER,
		.subtype.link_subtype = CORESIGHT_DEV_SUBTYPE_LINK_FIFO,
		.ops = &etf_ops,
	};
	device->sink.own_ram = ram_get(ETF_SIZE, NULL, 0);
	return device->sink.own_ram ? 0 : -ENOMEM;
}

int sink_describe_etb(struct fakecs_device *device, int number)
{
	int err = sink_describe_etf(device, number);

	snprintf(device->name, sizeof(device->name), "etb%d", number);
	device->desc.type = CORESIGHT_DEV_TYPE_SINK;
	device->sink.forgets_joiners = true;
	return err;
}

void sink_forget(struct fakecs_device *device)
{
	ram_put(device->sink.own_ram);
}
