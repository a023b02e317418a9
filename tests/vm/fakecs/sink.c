// SPDX-License-Identifier: GPL-2.0
/*
 * The two TMCs. Like the real ones they fill a circular buffer, so the newest
 * trace survives, and copy it to perf's AUX area only when the event stops.
 * Unlike them they give each event a buffer of its own, even when several run
 * at once.
 */

#include <linux/perf_event.h>
#include <linux/sizes.h>
#include <linux/slab.h>
#include <linux/vmalloc.h>

#include "fakecs.h"

#define ETF_SIZE	SZ_64K
#define ETR_MIN_SIZE	SZ_1M
#define BARRIER_WORD	0x7fffffff

struct sink_buffer {
	u8 *ram;
	size_t size;
	size_t written;		/* Since the event started; can exceed @size. */
	void **aux_pages;
	size_t aux_size;
	bool overwrite;
	pid_t owner;
};

/* The start of the core's private struct etm_event_data. */
struct etm_event_head {
	struct work_struct work;
	cpumask_t cpus;
	cpumask_t cpus_with_id_reported;
	struct sink_buffer *buffer;
};

/* The core enables a path's sink just before its source, on the same CPU. */
static DEFINE_PER_CPU(struct sink_buffer *, routes);
static DEFINE_RAW_SPINLOCK(owner_lock);

struct sink_buffer *sink_for_this_cpu(void)
{
	return this_cpu_read(routes);
}

void sink_write_frame(struct sink_buffer *buffer, const u8 *frame)
{
	memcpy(buffer->ram + buffer->written % buffer->size, frame, FRAME_SIZE);
	buffer->written += FRAME_SIZE;
}

static void *sink_alloc_buffer(struct coresight_device *csdev,
			       struct perf_event *event, void **pages,
			       int nr_pages, bool overwrite)
{
	struct sink_buffer *buffer = kzalloc(sizeof(*buffer), GFP_KERNEL);

	if (!buffer)
		return NULL;
	buffer->aux_pages = pages;
	buffer->aux_size = (size_t)nr_pages * PAGE_SIZE;
	buffer->overwrite = overwrite;
	buffer->owner = task_pid_nr(event->owner);

	if (csdev->subtype.sink_subtype == CORESIGHT_DEV_SUBTYPE_SINK_SYSMEM)
		buffer->size = max_t(size_t, buffer->aux_size, ETR_MIN_SIZE);
	else
		buffer->size = ETF_SIZE;
	buffer->ram = vmalloc(buffer->size);
	if (!buffer->ram) {
		kfree(buffer);
		return NULL;
	}
	return buffer;
}

static void sink_free_buffer(void *config)
{
	struct sink_buffer *buffer = config;

	vfree(buffer->ram);
	kfree(buffer);
}

static int sink_enable(struct coresight_device *csdev, enum cs_mode mode,
		       void *handle)
{
	struct fakecs_device *sink = to_fakecs(csdev);
	struct etm_event_head *event;

	if (mode != CS_MODE_PERF)
		return -EINVAL;
	event = perf_get_aux(handle);

	guard(raw_spinlock_irqsave)(&owner_lock);
	if (csdev->refcnt && sink->owner != event->buffer->owner)
		return -EBUSY;
	sink->owner = event->buffer->owner;
	csdev->refcnt++;

	event->buffer->written = 0;
	this_cpu_write(routes, event->buffer);
	return 0;
}

static int sink_disable(struct coresight_device *csdev)
{
	guard(raw_spinlock_irqsave)(&owner_lock);
	return --csdev->refcnt ? -EBUSY : 0;
}

static void *aux_address(struct sink_buffer *buffer, size_t position)
{
	size_t offset = position % buffer->aux_size;

	return buffer->aux_pages[offset / PAGE_SIZE] + offset_in_page(offset);
}

static unsigned long sink_update_buffer(struct coresight_device *csdev,
					struct perf_output_handle *handle,
					void *config)
{
	struct sink_buffer *buffer = config;
	size_t size, lost;

	feed_drain(buffer);

	/* In overwrite mode a chunk can be larger than the AUX area. */
	size = min(buffer->written, buffer->size);
	if (!buffer->overwrite)
		size = min(size, round_down(handle->size, FRAME_SIZE));
	lost = buffer->written - size;

	if (lost && size)
		memset32((u32 *)(buffer->ram + lost % buffer->size),
			 BARRIER_WORD, FRAME_SIZE / sizeof(u32));
	for (size_t done = 0; done < size; done += FRAME_SIZE)
		memcpy(aux_address(buffer, handle->head + done),
		       buffer->ram + (lost + done) % buffer->size, FRAME_SIZE);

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

void sink_describe_etr(struct fakecs_device *device)
{
	strscpy(device->name, "tmc_etr0");
	device->desc = (struct coresight_desc) {
		.type = CORESIGHT_DEV_TYPE_SINK,
		.subtype.sink_subtype = CORESIGHT_DEV_SUBTYPE_SINK_SYSMEM,
		.ops = &etr_ops,
	};
}

void sink_describe_etf(struct fakecs_device *device)
{
	strscpy(device->name, "tmc_etf0");
	device->desc = (struct coresight_desc) {
		.type = CORESIGHT_DEV_TYPE_LINKSINK,
		.subtype.sink_subtype = CORESIGHT_DEV_SUBTYPE_SINK_BUFFER,
		.subtype.link_subtype = CORESIGHT_DEV_SUBTYPE_LINK_FIFO,
		.ops = &etf_ops,
	};
}
