// SPDX-License-Identifier: GPL-2.0
/* One ETMv4 or ETE per CPU: what perf enables, and the registers that sysfs shows. */

#include <linux/coresight-pmu.h>
#include <linux/moduleparam.h>
#include <linux/perf_event.h>
#include <linux/pid_namespace.h>
#include <asm/cpufeature.h>

#include "fakecs.h"

/* Exported by coresight.ko, but declared only in its private headers. */
int coresight_trace_id_read_cpu_id_map(int cpu,
				       struct coresight_trace_id_map *id_map);

static bool step = true;
module_param(step, bool, 0644);
MODULE_PARM_DESC(step, "Trace execution (off: deliver only /dev/fakecs data)");

static DEFINE_PER_CPU(struct encoder, encoders);

/* The core's private struct etm_filters. */
struct etm_filters {
	struct {
		unsigned long start, stop;
		int type;
	} filters[MAX_RANGES];
	unsigned int count;
};

static u32 comparator_pairs(const struct fakecs_device *device)
{
	return device->basic ? 0 : 4;
}

static int source_cpu_id(struct coresight_device *csdev)
{
	return to_fakecs(csdev)->cpu;
}

static int source_enable(struct coresight_device *csdev,
			 struct perf_event *event, enum cs_mode mode,
			 struct coresight_trace_id_map *id_map)
{
	const struct fakecs_device *device = to_fakecs(csdev);
	struct etm_filters *filters;
	struct encoder *encoder;
	int trace_id;
	u64 options;

	/* A capture through sysfs holds the devices, but traces nothing. */
	if (mode == CS_MODE_SYSFS)
		return coresight_take_mode(csdev, mode) ? 0 : -EBUSY;

	/* The second context ID needs a kernel that runs at EL2. */
	if (event->attr.config & BIT(ETM_OPT_CTXTID2))
		return -EINVAL;

	perf_event_addr_filters_sync(event);
	filters = event->hw.addr_filters;
	if (filters->count > comparator_pairs(device))
		return -ENOSPC;
	/* As on hardware, an option that the tracer lacks has no effect. */
	options = device->basic ? 0 : event->attr.config;

	trace_id = coresight_trace_id_read_cpu_id_map(source_cpu_id(csdev),
						      id_map);
	if (trace_id <= 0)
		return -EINVAL;
	if (!coresight_take_mode(csdev, mode))
		return -EBUSY;

	encoder = this_cpu_ptr(&encoders);
	*encoder = (struct encoder) {
		.output = { .sink = sink_for_this_cpu(), .trace_id = trace_id },
		.context_ids = options & BIT(ETM_OPT_CTXTID) &&
			       task_is_in_init_pid_ns(current),
		.timestamps = options & BIT(ETM_OPT_TS),
		.cycle_counts = options & BIT(ETM_OPT_CYCACC),
		.return_stack = options & BIT(ETM_OPT_RETSTK),
		.kernel = !event->attr.exclude_kernel,
		/* Stepped, the owner of whole CPUs could not keep up with them. */
		.spared = event->hw.target || !event->owner ? 0 : task_tgid_nr(event->owner),
		.range_count = filters->count,
	};
	for (unsigned int i = 0; i < filters->count; i++)
		encoder->ranges[i] = (struct address_range) {
			filters->filters[i].start, filters->filters[i].stop
		};
	if (!READ_ONCE(step))
		return 0;

	encode_sync(encoder);
	if (!event->attr.exclude_user)
		stepping_start(encoder);
	return 0;
}

static void source_disable(struct coresight_device *csdev,
			   struct perf_event *event)
{
	if (coresight_get_mode(csdev) == CS_MODE_PERF) {
		stepping_stop();
		formatter_flush(&this_cpu_ptr(&encoders)->output);
	}
	coresight_set_mode(csdev, CS_MODE_DISABLED);
}

static const struct coresight_ops_source source_ops = {
	.cpu_id = source_cpu_id,
	.enable = source_enable,
	.disable = source_disable,
};

static const struct coresight_ops etm_ops = {
	.source_ops = &source_ops,
};

/* Decoders know pointer-authentication branches only from ETMv4.4 on. */
static u32 minor_version(void)
{
	return cpu_have_named_feature(PACA) ? 4 : 0;
}

static const struct fakecs_device *source_of(struct device *dev)
{
	return to_fakecs(to_coresight_device(dev));
}

#define ETM_REGISTER(name, value)					\
static ssize_t name##_show(struct device *dev,				\
			   struct device_attribute *attr, char *buf)	\
{									\
	return sysfs_emit(buf, "0x%x\n", (value));			\
}									\
static DEVICE_ATTR_RO(name)

/* Those of a Cortex-A5x tracer: no speculation and no data trace. */
ETM_REGISTER(trcidr0, source_of(dev)->basic ? 0x20000401 : 0x28000ea1);
ETM_REGISTER(trcidr1, source_of(dev)->ete ? 0x4100fff0 : 0x4100f403 | minor_version() << 4);
ETM_REGISTER(trcidr2, source_of(dev)->basic ? 0x8 : 0x488);
ETM_REGISTER(trcidr3, 0x0d7b0004);
ETM_REGISTER(trcidr4, 0x11170000 | comparator_pairs(source_of(dev)));
ETM_REGISTER(trcidr5, 0x28c7081e);
ETM_REGISTER(trcidr8, 0);
ETM_REGISTER(trcidr9, 0);
ETM_REGISTER(trcidr10, 0);
ETM_REGISTER(trcidr11, 0);
ETM_REGISTER(trcidr12, 0);
ETM_REGISTER(trcidr13, 0);
ETM_REGISTER(trcauthstatus, 0xcc);
ETM_REGISTER(trcdevarch, source_of(dev)->ete ? 0x47705a13 : 0x47704a13 | minor_version() << 16);

/* 1 stands for the virtual counter. */
static ssize_t ts_source_show(struct device *dev, struct device_attribute *attr,
			      char *buf)
{
	return sysfs_emit(buf, "1\n");
}
static DEVICE_ATTR_RO(ts_source);

static struct attribute *top_attrs[] = {
	&dev_attr_ts_source.attr,
	NULL
};

static struct attribute *trcidr_attrs[] = {
	&dev_attr_trcidr0.attr,
	&dev_attr_trcidr1.attr,
	&dev_attr_trcidr2.attr,
	&dev_attr_trcidr3.attr,
	&dev_attr_trcidr4.attr,
	&dev_attr_trcidr5.attr,
	&dev_attr_trcidr8.attr,
	&dev_attr_trcidr9.attr,
	&dev_attr_trcidr10.attr,
	&dev_attr_trcidr11.attr,
	&dev_attr_trcidr12.attr,
	&dev_attr_trcidr13.attr,
	NULL
};

static struct attribute *mgmt_attrs[] = {
	&dev_attr_trcauthstatus.attr,
	&dev_attr_trcdevarch.attr,
	NULL
};

static const struct attribute_group *etm_groups[] = {
	&(const struct attribute_group) { .attrs = top_attrs },
	&(const struct attribute_group) { .name = "trcidr", .attrs = trcidr_attrs },
	&(const struct attribute_group) { .name = "mgmt", .attrs = mgmt_attrs },
	NULL
};

void source_describe(struct fakecs_device *device, int cpu, bool ete, bool basic)
{
	snprintf(device->name, sizeof(device->name), "%s%d", ete ? "ete" : "etm", cpu);
	device->ete = ete;
	device->basic = basic;
	device->cpu = cpu;
	device->desc = (struct coresight_desc) {
		.type = CORESIGHT_DEV_TYPE_SOURCE,
		.subtype.source_subtype = CORESIGHT_DEV_SUBTYPE_SOURCE_PROC,
		.ops = &etm_ops,
		.groups = etm_groups,
	};
}
