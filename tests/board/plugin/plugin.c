// SPDX-License-Identifier: GPL-2.0-or-later
// A virtual CoreSight board, as a plugin for QEMU's virt machine. It is used only by tests and by scripts/board.
//
// Each argument places one device, as KIND=ADDRESS:NEXT:PORT:CPU. The device sends its trace to that input port of the
// earlier device whose address is NEXT. machine.py writes these arguments, and the device tree that goes with them.

#include <inttypes.h>
#include <stdio.h>

#include "cpu.h"
#include "device.h"

#define EXPORT __attribute__((visibility("default")))

enum { MAX_DEVICES = 64 };

static const struct kind {
    const char *name;
    void (*create)(const struct place *);
} KINDS[] = {
    {"etm4", etm4_create}, {"etm4.4", etm4_4_create}, {"basic-etm4", basic_etm4_create}, {"ete", ete_create},
    {"etm3", etm3_create}, {"funnel", funnel_create}, {"etf", etf_create}, {"etr", etr_create},
    {"etb", etb_create}, {"control", control_create},
};

static struct request {
    const struct kind *kind;
    struct place place;
} requests[MAX_DEVICES];
static unsigned request_count;

static bool parse(const char *argument, struct request *request)
{
    struct place *place = &request->place;
    char name[16];

    if (sscanf(argument, "%15[^=]=%" SCNx64 ":%" SCNx64 ":%u:%u", name, &place->address, &place->next, &place->port,
               &place->cpu) != 5)
        return false;
    for (size_t i = 0; i < COUNT(KINDS); i++)
        if (strcmp(KINDS[i].name, name) == 0)
            request->kind = &KINDS[i];
    return request->kind && place->cpu < MAX_CPUS;
}

static void create_devices(UNUSED struct notifier *notifier, UNUSED void *data)
{
    for (unsigned i = 0; i < request_count; i++)
        requests[i].kind->create(&requests[i].place);
}

EXPORT int qemu_plugin_version = PLUGIN_VERSION;

EXPORT int qemu_plugin_install(plugin_id plugin, UNUSED const void *qemu, int count, char **arguments)
{
    static struct notifier machine_is_built = {.notify = create_devices};
    unsigned traced_cpus = 0, ete_cpus = 0;

    for (int i = 0; i < count; i++) {
        struct request *request = &requests[request_count++];

        if (i == MAX_DEVICES || !parse(arguments[i], request))
            errx(EXIT_FAILURE, "the board cannot place %s", arguments[i]);
        if (request->kind->create == ete_create)
            ete_cpus |= BIT(request->place.cpu);
        else if (strstr(request->kind->name, "etm4"))
            traced_cpus |= BIT(request->place.cpu);
    }
    if (traced_cpus | ete_cpus)
        cpus_follow(plugin, ete_cpus);
    qemu_add_machine_init_done_notifier(&machine_is_built);
    return 0;
}
