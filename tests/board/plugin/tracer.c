// SPDX-License-Identifier: GPL-2.0-or-later
// A block's first instruction shows where the waypoint before it led, so each waypoint is traced one block late.

#include "habits.h"
#include "tracer.h"

enum { FIFO_SIZE = 128, NANOSECONDS_PER_TICK = 16 };
// The driver may ask for a timestamp at every cycle, and a tracer chooses how many it leaves out.
enum { WAYPOINTS_PER_TIMESTAMP = 64 };
// An overflow loses up to two to this power of blocks, and most lose far fewer.
enum { LONGEST_OVERFLOW_BITS = 8 };
enum { CPSR_AARCH32 = BIT(4), CPSR_LEVEL_SHIFT = 2, ESR_CLASS_SHIFT = 26, VECTOR_SIZE = 0x80 };
enum vector { SYNCHRONOUS_VECTOR, IRQ_VECTOR, FIQ_VECTOR, ERROR_VECTOR, VECTOR_COUNT };

// These are the classes in ESR_EL1 that are no plain trap. Most have one value from EL0 and the next from EL1.
static const enum exception_type TYPE_OF_CLASS[64] = {
    [0x11] = CALL, [0x15] = CALL,                           // SVC
    [0x20 ... 0x21] = INSTRUCTION_FAULT,
    [0x22] = ALIGNMENT, [0x26] = ALIGNMENT,                 // The pc, and the stack pointer
    [0x24 ... 0x25] = DATA_FAULT,
    [0x30 ... 0x33] = INSTRUCTION_DEBUG,                    // Breakpoints and steps
    [0x34 ... 0x35] = DATA_DEBUG,
    [0x38] = INSTRUCTION_DEBUG, [0x3c] = INSTRUCTION_DEBUG, // BKPT and BRK
};

static struct tracer *tracers[MAX_CPUS];

static void send(struct tracer *tracer)
{
    size_t size = tracer->encoder.size;

    tracer->bytes_sent += size;
    tracer->encoder.size = 0;
    if (size && !habit(SILENT))
        tracer->output(tracer->owner, tracer->encoder.bytes, size);
}

static void put_timestamp(struct tracer *tracer)
{
    tracer->owes_timestamp = false;
    if (!tracer->settings.has_timestamps)
        return;
    uint64_t now = qemu_clock_get_ns(VIRTUAL_CLOCK) + tracer->cpu % 2 * habit(SKEWED_TIMESTAMPS);
    if (habit(COARSE_TIMESTAMPS))
        now -= now % habit(COARSE_TIMESTAMPS);
    now /= NANOSECONDS_PER_TICK;
    if (tracer->settings.cycle_threshold)
        encode_timestamp_with_cycles(&tracer->encoder, now, tracer->cycles - tracer->cycles_at_count);
    else
        encode_timestamp(&tracer->encoder, now);
    tracer->cycles_at_timestamp = tracer->cycles;
    tracer->waypoints_since_timestamp = 0;
}

static bool timestamp_is_due(const struct tracer *tracer)
{
    unsigned period = tracer->settings.timestamp_period;

    return tracer->owes_timestamp ||
           (period && tracer->cycles - tracer->cycles_at_timestamp >= period &&
            (tracer->waypoints_since_timestamp >= WAYPOINTS_PER_TIMESTAMP || habit(DENSE_TIMESTAMPS)));
}

static bool sync_is_due(const struct tracer *tracer)
{
    return tracer->bytes_sent >= tracer->next_sync;
}

static void put_sync(struct tracer *tracer)
{
    encode_sync(&tracer->encoder, tracer->settings.cycle_threshold);
    tracer->return_count = 0;
    tracer->owes_timestamp = true;
    tracer->next_sync = tracer->settings.sync_period ? tracer->bytes_sent + tracer->settings.sync_period : UINT64_MAX;
}

// Returns the CPU's context. It has the ID if that has changed, or if the packet must be complete.
static struct context take_context(struct tracer *tracer, bool is_complete)
{
    uint32_t id = tracer->settings.has_context_ids ? cpu_read(tracer->cpu, CONTEXTIDR) : 0;

    tracer->context.has_id = tracer->settings.has_context_ids && (is_complete || id != tracer->context.id);
    tracer->context.id = id;
    return tracer->context;
}

// Says all that a decoder needs to start at this address.
static void put_position(struct tracer *tracer, uint64_t address)
{
    if (habit(TRACE_ON_IN_SYNC)) {
        encode_context(&tracer->encoder, take_context(tracer, true));
        encode_full_address(&tracer->encoder, address);
        return;
    }
    encode_address_with_context(&tracer->encoder, address, take_context(tracer, true));
    if (tracer->owes_timestamp)
        put_timestamp(tracer);
}

static void turn_on(struct tracer *tracer, uint64_t address)
{
    if (sync_is_due(tracer))
        put_sync(tracer);
    encode_trace_on(&tracer->encoder);
    put_position(tracer, address);
    tracer->return_count = 0;
    tracer->range_start = address;
    tracer->state = TRACING;
}

// Finds the first address from `start` and before `end` that the ranges let through.
static bool find_traced(const struct tracer *tracer, uint64_t start, uint64_t end, uint64_t *first)
{
    const struct settings *settings = &tracer->settings;

    *first = settings->range_count ? end : start;
    for (const struct range *range = settings->ranges; range < settings->ranges + settings->range_count; range++)
        if (start <= range->last && range->first < *first)
            *first = range->first > start ? range->first : start;
    return *first != end;
}

static bool is_traced(const struct tracer *tracer, uint64_t address)
{
    uint64_t first;

    return find_traced(tracer, address, address + INSTRUCTION_SIZE, &first);
}

// Decides whether the FIFO has no room for the next element. Chance places each overflow, but within bounds that a test
// can count on: it comes between a half and one and a half intervals after the last, and long losses take turns with
// short ones.
static void maybe_overflow(struct tracer *tracer)
{
    unsigned interval = habit(OVERFLOW);

    if (tracer->state != TRACING || !interval || ++tracer->since_overflow < interval / 2 + tracer->dice % interval)
        return;
    tracer->since_overflow = 0;
    tracer->dice = nrand48(tracer->random_state);
    tracer->blocks_to_lose = nrand48(tracer->random_state) % BIT(tracer->overflows++ % (LONGEST_OVERFLOW_BITS + 1));
    tracer->state = OVERFLOWED;
    count_loss();
}

// Counts a conditional branch, and says whether it is to be traced the wrong way.
static bool atom_is_wrong(struct tracer *tracer)
{
    unsigned interval = habit(WRONG_ATOMS);

    return interval && ++tracer->conditional_branches % interval == 0;
}

// As on a Juno, the trace goes on with Overflow, A-sync, Trace Info, Trace On and an address with its context.
static void end_overflow(struct tracer *tracer)
{
    encode_overflow(&tracer->encoder);
    tracer_request_sync(tracer);
    tracer->state = WAITING;
}

static void put_atom(struct tracer *tracer, bool is_taken)
{
    uint64_t cycles = tracer->cycles - tracer->cycles_at_count, threshold = tracer->settings.cycle_threshold;

    encode_atom(&tracer->encoder, is_taken);
    tracer->waypoints_since_timestamp++;
    if (threshold && cycles >= threshold) {
        encode_cycle_count(&tracer->encoder, cycles - threshold);
        tracer->cycles_at_count = tracer->cycles;
    }
}

static bool pop_return(struct tracer *tracer, uint64_t target)
{
    if (!tracer->return_count || tracer->returns[tracer->return_top % RETURN_STACK_DEPTH] != target)
        return false;
    tracer->return_top--;
    tracer->return_count--;
    return true;
}

static void push_return(struct tracer *tracer, uint64_t address)
{
    tracer->returns[++tracer->return_top % RETURN_STACK_DEPTH] = address;
    if (tracer->return_count < RETURN_STACK_DEPTH)
        tracer->return_count++;
}

// Traces a waypoint that has run, and has led to `next`.
static void put_waypoint(struct tracer *tracer, union waypoint waypoint, uint64_t next, bool may_pop)
{
    uint64_t after = tracer->block + waypoint.offset + INSTRUCTION_SIZE;
    bool is_taken = waypoint.kind != CONDITIONAL_BRANCH || next != after;

    put_atom(tracer, is_taken ^ (waypoint.kind == CONDITIONAL_BRANCH && atom_is_wrong(tracer)));
    if (waypoint.kind == INDIRECT_BRANCH) {
        if (waypoint.links || !may_pop || !pop_return(tracer, next))
            encode_target(&tracer->encoder, next);
    } else if (waypoint.kind == BARRIER && take_context(tracer, false).has_id) {
        encode_address_with_context(&tracer->encoder, next, tracer->context);
    }
    if (waypoint.links && tracer->settings.has_return_stack)
        push_return(tracer, after);
    tracer->range_start = next;
}

// Reading the pc is slow, so this works it out from the last waypoint where it can.
static uint64_t locate(const struct tracer *tracer, union waypoint waypoint, union block block)
{
    uint64_t from = tracer->block + waypoint.offset, target = from + waypoint.distance, after = from + INSTRUCTION_SIZE;
    bool is_ambiguous = waypoint.kind == CONDITIONAL_BRANCH && (target - after) % PAGE_SIZE == 0;

    if (!tracer->knows_block || waypoint.kind == NO_WAYPOINT || waypoint.kind == INDIRECT_BRANCH || is_ambiguous)
        return cpu_read(tracer->cpu, PC);
    return target % PAGE_SIZE == block.page_offset ? target : after;
}

// A tracer leaves its ranges, synchronises and writes timestamps only at a waypoint.
static void pass_waypoint(struct tracer *tracer, union waypoint waypoint, uint64_t pc)
{
    put_waypoint(tracer, waypoint, pc, true);
    if (!is_traced(tracer, pc)) {
        if (habit(LEAVING_ADDRESS) && waypoint.kind != INDIRECT_BRANCH)
            encode_target(&tracer->encoder, pc);
        tracer->state = WAITING;
    } else if (sync_is_due(tracer) && habit(TRACE_ON_IN_SYNC)) {
        turn_on(tracer, pc);
    } else if (sync_is_due(tracer)) {
        put_sync(tracer);
        put_position(tracer, pc);
    } else if (timestamp_is_due(tracer)) {
        put_timestamp(tracer);
    }
}

void tracer_enter_block(unsigned cpu, void *description)
{
    struct tracer *tracer = tracers[cpu];
    union block block = {description};
    union waypoint waypoint = tracer->progress->waypoint;
    uint64_t pc = locate(tracer, waypoint, block), first;

    tracer->progress->waypoint.word = 0;
    if (waypoint.kind)
        maybe_overflow(tracer);
    if (waypoint.kind && tracer->state == TRACING)
        pass_waypoint(tracer, waypoint, pc);
    if (tracer->state == OVERFLOWED && tracer->blocks_to_lose-- == 0)
        end_overflow(tracer);
    if (tracer->state == WAITING && find_traced(tracer, pc, pc + block.length * INSTRUCTION_SIZE, &first))
        turn_on(tracer, first);

    tracer->block = pc;
    tracer->knows_block = true;
    tracer->cycles += block.length;
    if (tracer->encoder.size >= FIFO_SIZE)
        send(tracer);
}

// Has blocks report only if the CPU's present level is traced.
static void watch_level(struct tracer *tracer)
{
    uint32_t cpsr = cpu_read(tracer->cpu, CPSR);

    tracer->context.level = cpsr >> CPSR_LEVEL_SHIFT & 3;
    tracer->progress->is_watched = tracer->state != DISABLED && !(cpsr & CPSR_AARCH32) &&
                                   tracer->traced_levels & BIT(tracer->context.level);
    tracer->progress->waypoint.word = 0;
    tracer->knows_block = false;
}

static enum exception_type classify_exception(const struct tracer *tracer, uint64_t vector)
{
    switch (vector / VECTOR_SIZE % VECTOR_COUNT) {
    case IRQ_VECTOR: return IRQ;
    case FIQ_VECTOR: return FIQ;
    case ERROR_VECTOR: return SYSTEM_ERROR;
    default: return TYPE_OF_CLASS[(uint32_t)cpu_read(tracer->cpu, ESR) >> ESR_CLASS_SHIFT] ?: TRAP;
    }
}

static void put_exception(struct tracer *tracer, union waypoint waypoint, uint64_t vector)
{
    enum exception_type type = classify_exception(tracer, vector);
    uint64_t return_address = cpu_read(tracer->cpu, ELR);
    bool waypoint_trapped = type == TRAP && return_address == tracer->block + waypoint.offset;

    if (waypoint.kind && !waypoint_trapped)
        put_waypoint(tracer, waypoint, return_address, !habit(SHORT_EXCEPTION));
    // The short form stands for an address, so a decoder would not pop the return stack for a branch before it.
    if (habit(SHORT_EXCEPTION) && return_address == tracer->range_start &&
        (tracer->encoder.has_target || !tracer->settings.has_return_stack))
        encode_short_exception(&tracer->encoder, type, return_address);
    else
        encode_exception(&tracer->encoder, type, return_address);
}

// With this habit, an exception is traced even if it comes before the first instruction after a return to EL0.
static void maybe_turn_on_early(struct tracer *tracer)
{
    if (habit(EARLY_EXCEPTION) && tracer->state == WAITING && tracer->progress->is_watched && !tracer->knows_block &&
        tracer->context.level == 0 && is_traced(tracer, cpu_read(tracer->cpu, ELR)))
        turn_on(tracer, cpu_read(tracer->cpu, ELR));
}

// QEMU calls this after it has taken an exception, and after an ERET.
static void change_level(UNUSED void *cpu, void *opaque)
{
    struct tracer *tracer = opaque;

    if (tracer->state == DISABLED)
        return;
    maybe_turn_on_early(tracer);
    maybe_overflow(tracer);
    if (tracer->state != TRACING) {
        watch_level(tracer);
        return;
    }

    union waypoint waypoint = tracer->progress->waypoint;
    uint64_t pc = cpu_read(tracer->cpu, PC);
    if (waypoint.kind == EXCEPTION_RETURN && tracer->context.level > 0) {
        put_atom(tracer, true);
        if (tracer->settings.marks_exception_returns)
            encode_exception_return(&tracer->encoder);
    } else {
        put_exception(tracer, waypoint, pc);
    }

    watch_level(tracer);
    if (!tracer->progress->is_watched || !is_traced(tracer, pc))
        tracer->state = WAITING;
    if (tracer->state == TRACING || habit(LEAVING_ADDRESS))
        encode_address_with_context(&tracer->encoder, pc, take_context(tracer, false));
    tracer->range_start = pc;
    put_timestamp(tracer);
    // A FIFO drains as soon as nothing more is coming.
    if (tracer->state == WAITING || tracer->encoder.size >= FIFO_SIZE)
        send(tracer);
}

void tracer_attach(struct tracer *tracer)
{
    tracers[tracer->cpu] = tracer;
    tracer->random_state[2] = tracer->cpu + 1;
    arm_register_el_change_hook(qemu_get_cpu(tracer->cpu), change_level, tracer);
}

void tracer_enable(struct tracer *tracer, struct settings settings)
{
    tracer->progress = cpu_progress(tracer->cpu);
    tracer->settings = settings;
    tracer->state = WAITING;
    watch_level(tracer);
    put_sync(tracer);
    if (habit(A53_OPENING) || habit(A53_ZERO_OPENING))
        encode_full_address(&tracer->encoder, habit(A53_OPENING) ? tracer->range_start : 0);
    else if (!habit(TRACE_ON_IN_SYNC))
        put_timestamp(tracer);
}

void tracer_disable(struct tracer *tracer)
{
    if (tracer->state == OVERFLOWED)
        end_overflow(tracer);
    else if (!tracer->owes_timestamp)
        put_timestamp(tracer);
    tracer_flush(tracer);
    tracer->state = DISABLED;
    watch_level(tracer);
}

void tracer_set_levels(struct tracer *tracer, unsigned levels)
{
    bool changes_present_level = (levels ^ tracer->traced_levels) & BIT(tracer->context.level);

    tracer->traced_levels = levels;
    if (tracer->state == DISABLED || !changes_present_level)
        return;
    watch_level(tracer);
    if (tracer->state == TRACING)
        tracer->state = WAITING;
}

void tracer_flush(struct tracer *tracer)
{
    encode_waiting(&tracer->encoder);
    send(tracer);
}

void tracer_request_sync(struct tracer *tracer)
{
    tracer->next_sync = 0;
}
