// SPDX-License-Identifier: GPL-2.0
/*
 * One ETMv3.5 per CPU. Armv7 cannot step a task unseen, so it traces nothing:
 * the sinks deliver only what is written to /dev/fakecs.
 */

#include <linux/coresight-pmu.h>
#include <linux/moduleparam.h>
#include <linux/perf_event.h>

#include "fakecs.h"

#define KNOWN_OPTIONS (BIT(ETM_OPT_CYCACC) | BIT(ETM_OPT_TS) | BIT(ETM_OPT_RETSTK))

int hooks_install(void)
{
	return 0;
}

void hooks_remove(void)
{
}

static int etm3_cpu_id(struct coresight_device *csdev)
{
	return to_fakecs(csdev)->cpu;
}

static int etm3_enable(struct coresight_device *csdev, struct perf_event *event,
		       enum cs_mode mode, struct coresight_trace_id_map *id_map)
{
	/* The real driver would trace with every option off, and not say so. */
	if (mode == CS_MODE_PERF && event->attr.config & ~KNOWN_OPTIONS)
		return -EINVAL;
	return coresight_take_mode(csdev, mode) ? 0 : -EBUSY;
}

static void etm3_disable(struct coresight_device *csdev, struct perf_event *event)
{
	coresight_set_mode(csdev, CS_MODE_DISABLED);
}

static const struct coresight_ops etm3_ops = {
	.source_ops = &(const struct coresight_ops_source) {
		.cpu_id = etm3_cpu_id,
		.enable = etm3_enable,
		.disable = etm3_disable,
	},
};

static bool ptm;
module_param(ptm, bool, 0644);
MODULE_PARM_DESC(ptm, "Show the ID of a Cortex-A15's PTM, not of a Cortex-A7's ETM");

static ssize_t etmidr_show(struct device *dev, struct device_attribute *attr, char *buf)
{
	return sysfs_emit(buf, "%#x\n", ptm ? 0x411cf312 : 0x410cf250);
}
static DEVICE_ATTR_RO(etmidr);
static DEVICE_STRING_ATTR_RO(etmccer, 0444, "0x344008f2");

static struct attribute *mgmt_attrs[] = {
	&dev_attr_etmccer.attr.attr,
	&dev_attr_etmidr.attr,
	NULL
};

static const struct attribute_group *etm3_groups[] = {
	&(const struct attribute_group) { .name = "mgmt", .attrs = mgmt_attrs },
	NULL
};

void source_describe(struct fakecs_device *device, int cpu, bool ete, bool basic)
{
	snprintf(device->name, sizeof(device->name), "etm%d", cpu);
	device->cpu = cpu;
	device->desc.type = CORESIGHT_DEV_TYPE_SOURCE;
	device->desc.subtype.source_subtype = CORESIGHT_DEV_SUBTYPE_SOURCE_PROC;
	device->desc.ops = &etm3_ops;
	device->desc.groups = etm3_groups;
}
