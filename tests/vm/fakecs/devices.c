// SPDX-License-Identifier: GPL-2.0
/* The topologies, and their registration. */

#include <linux/module.h>
#include <linux/platform_device.h>
#include <linux/property.h>
#include <linux/slab.h>

#include "fakecs.h"

/* Exported by coresight.ko, but declared only in its private headers. */
int etm_perf_symlink(struct coresight_device *csdev, bool link);

static char *topology = "shared";
module_param(topology, charp, 0444);
MODULE_PARM_DESC(topology, "shared, etb, clusters, per-core, per-core-etf, trbe, mixed, unlinked or no-sink");

static int no_tracer = -1;
module_param(no_tracer, int, 0444);
MODULE_PARM_DESC(no_tracer, "A CPU that has no tracer");

static int basic = -1;
module_param(basic, int, 0444);
MODULE_PARM_DESC(basic, "A CPU whose tracer has no optional feature");

#define MAX_DEVICES (3 * num_possible_cpus())

/* Each device comes after the one that it feeds. */
static struct fakecs_device *devices;
static int device_count;

static bool is(const char *name)
{
	return !strcmp(topology, name);
}

/* Adds the sinks numbered @number, and returns the one nearest the tracers. */
static struct fakecs_device *describe_sinks(int number, bool trbe)
{
	struct fakecs_device *sink = &devices[device_count++];
	int err = 0;

	if (trbe) {
		sink_describe_trbe(sink, number);
	} else if (is("per-core") || is("mixed") || is("unlinked")) {
		sink_describe_etr(sink, number);
	} else if (is("per-core-etf")) {
		err = sink_describe_etf(sink, number);
	} else if (is("etb")) {
		err = sink_describe_etb(sink, number);
	} else if (is("shared") || is("clusters")) {
		sink_describe_etr(sink, number);
		devices[device_count].output = sink;
		sink = &devices[device_count++];
		err = sink_describe_etf(sink, number);
	} else {
		err = -EINVAL;
	}
	return err ? ERR_PTR(err) : sink;
}

static int describe_topology(void)
{
	int sharers = is("shared") || is("etb") ? NR_CPUS : is("clusters") ? 2 : 1;
	struct fakecs_device *sink = NULL, *source;
	int cpu, number = -1;

	for_each_possible_cpu(cpu) {
		bool trbe = is("trbe") || (is("mixed") && cpu == 0);

		if (cpu == no_tracer)
			continue;
		if (number != cpu / sharers && !is("no-sink")) {
			number = cpu / sharers;
			sink = describe_sinks(number, trbe);
			if (IS_ERR(sink))
				return PTR_ERR(sink);
		}
		source = &devices[device_count++];
		source_describe(source, cpu, trbe, cpu == basic);
		source->output = is("unlinked") ? NULL : sink;
		source->output_port = cpu % sharers;
	}
	return 0;
}

static void forget_topology(void)
{
	for (int i = 0; i < device_count; i++)
		sink_forget(&devices[i]);
	kfree(devices);
}

static bool is_source(const struct fakecs_device *device)
{
	return device->desc.type == CORESIGHT_DEV_TYPE_SOURCE;
}

static int connect_output(struct fakecs_device *device)
{
	struct coresight_connection connection = {
		.dest_port = device->output_port,
		.dest_fwnode = device->output->fwnode,
	};
	struct coresight_connection *added;

	added = coresight_add_out_conn(device->desc.dev, device->desc.pdata,
				       &connection);
	if (IS_ERR(added))
		return PTR_ERR(added);
	/* The core drops this reference along with the connection. */
	fwnode_handle_get(added->dest_fwnode);
	return 0;
}

static int fakecs_probe(struct platform_device *pdev)
{
	struct fakecs_device *device = &devices[pdev->id];
	struct coresight_desc *desc = &device->desc;
	struct coresight_device *csdev;
	int err;

	platform_set_drvdata(pdev, device);
	desc->name = device->name;
	desc->dev = &pdev->dev;
	desc->pdata = devm_kzalloc(desc->dev, sizeof(*desc->pdata), GFP_KERNEL);
	if (!desc->pdata)
		return -ENOMEM;

	err = device->output ? connect_output(device) : 0;
	if (err)
		return err;

	csdev = coresight_register(desc);
	if (IS_ERR(csdev))
		return PTR_ERR(csdev);

	err = is_source(device) ? etm_perf_symlink(csdev, true) : 0;
	if (err) {
		coresight_unregister(csdev);
		return err;
	}
	device->csdev = csdev;
	return 0;
}

static void fakecs_remove(struct platform_device *pdev)
{
	struct fakecs_device *device = platform_get_drvdata(pdev);

	if (is_source(device))
		etm_perf_symlink(device->csdev, false);
	coresight_unregister(device->csdev);
}

/* The core pins a device's module through its parent's driver. */
static struct platform_driver fakecs_driver = {
	.probe = fakecs_probe,
	.remove = fakecs_remove,
	.driver = {
		.name = "fakecs",
		.probe_type = PROBE_FORCE_SYNCHRONOUS,
		.suppress_bind_attrs = true,
	},
};

static int add_device(int index)
{
	struct fakecs_device *device = &devices[index];
	struct platform_device_info info = { .name = "fakecs", .id = index };
	struct platform_device *pdev;

	/* Connections name their far end by its firmware node. */
	info.fwnode = fwnode_create_software_node(NULL, NULL);
	if (IS_ERR(info.fwnode))
		return PTR_ERR(info.fwnode);
	device->fwnode = info.fwnode;

	pdev = platform_device_register_full(&info);
	if (IS_ERR(pdev))
		return PTR_ERR(pdev);
	device->pdev = pdev;

	/* Registration succeeds even if the probe fails. */
	return device->csdev ? 0 : -ENODEV;
}

int devices_register(void)
{
	int err;

	devices = kcalloc(MAX_DEVICES, sizeof(*devices), GFP_KERNEL);
	if (!devices)
		return -ENOMEM;

	err = describe_topology() ?: platform_driver_register(&fakecs_driver);
	if (err) {
		forget_topology();
		return err;
	}

	for (int i = 0; i < device_count; i++) {
		err = add_device(i);
		if (err) {
			pr_err("cannot add %s: %d\n", devices[i].name, err);
			devices_unregister();
			return err;
		}
	}
	return 0;
}

void devices_unregister(void)
{
	for (int i = device_count - 1; i >= 0; i--) {
		platform_device_unregister(devices[i].pdev);
		fwnode_remove_software_node(devices[i].fwnode);
	}
	platform_driver_unregister(&fakecs_driver);
	forget_topology();
}
