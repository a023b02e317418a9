// SPDX-License-Identifier: GPL-2.0-or-later
// The registers of an ETMv4.0, which are a page of memory, and of an ETE, which are system registers. The driver enables
// and disables each on its own CPU.

#include "device.h"
#include "trbe.h"

enum { CORTEX_A53_ETM_PART = 0xbb95d, ETM4_DEVARCH = 0x47704a13, ETE_DEVARCH = 0x47705a13, AUTHSTATUS_ALLOWED = 0xcc };
enum {
    PRGCTLR = 0x004, STATR = 0x00c, CONFIGR = 0x010, TSCTLR = 0x030, SYNCPR = 0x034, CCCTLR = 0x038, TRACEIDR = 0x040,
    VICTLR = 0x080, VIIECTLR = 0x084, CNTRLDVR0 = 0x140, FIRST_ID = 0x180, IDR0 = 0x1e0, LAST_ID = 0x1fc,
    OSLAR = 0x300, OSLSR = 0x304, PDSR = 0x314, FIRST_64_BIT = 0x400, ACVR0 = 0x400, LAST_64_BIT = 0x678,
};
enum { PRGCTLR_ENABLED = BIT(0), STATR_IDLE = BIT(0), STATR_STABLE = BIT(1), PDSR_POWERED = BIT(0) };
enum { OSLAR_LOCK = BIT(0), OSLSR_LOCKED = BIT(1), OSLSR_OWN_LOCK = BIT(3), OSLSR_CPUS_LOCK = BIT(4) };
enum { CONFIGR_CYCLES = BIT(4), CONFIGR_CONTEXT_IDS = BIT(6), CONFIGR_TIMESTAMPS = BIT(11), CONFIGR_RETURN_STACK = BIT(12) };
enum { SYNCPR_MASK = 0x1f, CCCTLR_MASK = 0xfff, TRACEIDR_MASK = 0x7f, VICTLR_EXCLUDED_LEVELS_SHIFT = 20 };
enum { EL0_AND_EL1 = 3, ID_COUNT = 6, IDR1_MINOR_VERSION_SHIFT = 4 };

// These are TRCIDR0 to TRCIDR5. The first are a Cortex-A53's, and the second lack every optional feature.
static const uint32_t ETM4_IDS[ID_COUNT] = {0x28000ea1, 0x4100f403, 0x00000488, 0x0d7b0004, 0x11170004, 0x28c7081e};
static const uint32_t BASIC_IDS[ID_COUNT] = {0x20000401, 0x4100f403, 0x00000008, 0x0d7b0004, 0x11170000, 0x28c7081e};
static const uint32_t ETE_IDS[ID_COUNT] = {0x28000aa1, 0x4100fff0, 0x50001088, 0x017f0004, 0x11170004, 0x284709ff};

struct etm {
    struct device device;
    struct tracer tracer;
    uint32_t supported; // CONFIGR keeps only these bits.
    struct trbe *trbe;  // Only an ETE has this.
    uint64_t trfcr;
};

static struct settings read_settings(const struct etm *etm)
{
    const struct device *device = &etm->device;
    uint32_t config = REGISTER(device, CONFIGR), sync_bits = REGISTER(device, SYNCPR) & SYNCPR_MASK;
    struct settings settings = {
        .has_context_ids = config & CONFIGR_CONTEXT_IDS,
        .has_timestamps = config & CONFIGR_TIMESTAMPS,
        .has_return_stack = config & CONFIGR_RETURN_STACK,
        .marks_exception_returns = !etm->trbe,
        .cycle_threshold = config & CONFIGR_CYCLES ? REGISTER(device, CCCTLR) & CCCTLR_MASK : 0,
        .sync_period = sync_bits ? BIT(sync_bits) : 0,
        // The driver has the first counter ask for timestamps.
        .timestamp_period = REGISTER(device, TSCTLR) ? REGISTER(device, CNTRLDVR0) : 0,
    };

    for (unsigned pair = 0; pair < MAX_RANGES; pair++) {
        unsigned low = ACVR0 + 2 * pair * sizeof(uint64_t), high = low + sizeof(uint64_t);

        if (REGISTER(device, VIIECTLR) & BIT(pair))
            settings.ranges[settings.range_count++] = (struct range){REGISTER64(device, low), REGISTER64(device, high)};
    }
    return settings;
}

static void update_levels(struct etm *etm)
{
    unsigned excluded = REGISTER(&etm->device, VICTLR) >> VICTLR_EXCLUDED_LEVELS_SHIFT;

    tracer_set_levels(&etm->tracer, ~excluded & etm->trfcr & EL0_AND_EL1);
}

static uint32_t read_register(struct device *device, unsigned offset)
{
    if (offset == STATR)
        return ((struct etm *)device)->tracer.state == DISABLED ? STATR_IDLE | STATR_STABLE : 0;
    return REGISTER(device, offset);
}

static void write_register(struct device *device, unsigned offset, uint32_t value)
{
    struct etm *etm = (struct etm *)device;

    if (offset == OSLAR)
        REGISTER(device, OSLSR) = (REGISTER(device, OSLSR) & ~OSLSR_LOCKED) | (value & OSLAR_LOCK ? OSLSR_LOCKED : 0);
    else if (offset == CONFIGR)
        REGISTER(device, CONFIGR) = value & etm->supported;
    else if (offset < FIRST_ID || offset > LAST_ID)
        REGISTER(device, offset) = value;

    bool should_run = REGISTER(device, PRGCTLR) & PRGCTLR_ENABLED && !(REGISTER(device, OSLSR) & OSLSR_LOCKED);
    if (should_run && etm->tracer.state == DISABLED) {
        update_levels(etm);
        tracer_enable(&etm->tracer, read_settings(etm));
    } else if (!should_run && etm->tracer.state != DISABLED) {
        tracer_disable(&etm->tracer);
    }
}

static void output(void *owner, const uint8_t *bytes, size_t size)
{
    struct etm *etm = owner;

    if (etm->trbe)
        trbe_receive(etm->trbe, bytes, size);
    else
        device_send(&etm->device, (struct burst){REGISTER(&etm->device, TRACEIDR) & TRACEIDR_MASK, bytes, size});
}

static struct etm *create(const struct place *place, const uint32_t ids[ID_COUNT])
{
    static const struct model model = {CORTEX_A53_ETM_PART, TYPE_CPU_TRACER, read_register, write_register, NULL};
    struct etm *etm = device_create(sizeof *etm, &model, place);

    memcpy(&REGISTER(&etm->device, IDR0), ids, ID_COUNT * sizeof *ids);
    REGISTER(&etm->device, DEVARCH) = ETM4_DEVARCH;
    REGISTER(&etm->device, OSLSR) = OSLSR_OWN_LOCK | OSLSR_LOCKED;
    REGISTER(&etm->device, PDSR) = PDSR_POWERED;
    REGISTER(&etm->device, AUTHSTATUS) = AUTHSTATUS_ALLOWED;
    etm->supported = UINT32_MAX;
    etm->trfcr = EL0_AND_EL1;
    etm->tracer = (struct tracer){.cpu = place->cpu, .output = output, .owner = etm};
    tracer_attach(&etm->tracer);
    return etm;
}

void etm4_create(const struct place *place)
{
    create(place, ETM4_IDS);
}

// A decoder takes the branches that authenticate pointers for branches only from this version on.
void etm4_4_create(const struct place *place)
{
    REGISTER(&create(place, ETM4_IDS)->device, IDR0 + sizeof(uint32_t)) |= 4 << IDR1_MINOR_VERSION_SHIFT;
}

void basic_etm4_create(const struct place *place)
{
    create(place, BASIC_IDS)->supported = 0;
}

// An ETE's registers are numbered as the words of an ETM's page.
static unsigned offset_of(const struct system_register *which)
{
    return (which->crn << 7 | which->op2 << 4 | which->crm) * sizeof(uint32_t);
}

static bool has_64_bits(unsigned offset)
{
    return offset >= FIRST_64_BIT && offset <= LAST_64_BIT;
}

static uint64_t read_system_register(UNUSED void *cpu, const struct system_register *which)
{
    struct device *device = which->opaque;
    unsigned offset = offset_of(which);

    return has_64_bits(offset) ? REGISTER64(device, offset) : device_read(device, offset);
}

static void write_system_register(UNUSED void *cpu, const struct system_register *which, uint64_t value)
{
    unsigned offset = offset_of(which);

    device_write(which->opaque, offset, value);
    if (has_64_bits(offset))
        device_write(which->opaque, offset + sizeof(uint32_t), value >> 32);
}

static uint64_t read_trfcr(UNUSED void *cpu, const struct system_register *which)
{
    return ((struct etm *)which->opaque)->trfcr;
}

static void write_trfcr(UNUSED void *cpu, const struct system_register *which, uint64_t value)
{
    struct etm *ete = which->opaque;

    ete->trfcr = value;
    update_levels(ete);
}

void ete_create(const struct place *place)
{
    struct system_register trfcr = {.op0 = 3, .crn = 1, .crm = 2, .op2 = 1, .read = read_trfcr, .write = write_trfcr};
    struct etm *ete = create(place, ETE_IDS);

    REGISTER(&ete->device, DEVARCH) = ETE_DEVARCH;
    REGISTER(&ete->device, OSLSR) = OSLSR_CPUS_LOCK;
    ete->trfcr = 0;
    ete->trbe = trbe_create(&ete->tracer);
    cpu_add_register(place->cpu, trfcr, ete);
    for (unsigned word = 0; word < COUNT(ete->device.words); word++) {
        struct system_register description = {.op0 = 2, .op1 = 1, .crn = word >> 7, .op2 = word >> 4 & 7, .crm = word & 15,
                                              .read = read_system_register, .write = write_system_register};

        cpu_add_register(place->cpu, description, ete);
    }
}
