// SPDX-License-Identifier: GPL-2.0-or-later
// The names here are those of the ETMv4 architecture's chapter on packets.

#include "encoder.h"

enum header {
    EXTENSION = 0x00, TRACE_INFO = 0x01, TIMESTAMP = 0x02, TIMESTAMP_WITH_CYCLES = 0x03, TRACE_ON = 0x04,
    EXCEPTION = 0x06, EXCEPTION_RETURN_PACKET = 0x07, CYCLE_COUNT_FORMAT_1 = 0x0e, CONTEXT = 0x81,
    ADDRESS_WITH_CONTEXT_32 = 0x82, ADDRESS_WITH_CONTEXT_64 = 0x85, EXACT_MATCH = 0x90, SHORT_ADDRESS = 0x95,
    LONG_ADDRESS_32 = 0x9a, LONG_ADDRESS_64 = 0x9d,
    ATOM_FORMAT_1 = 0xf6, ATOM_FORMAT_2 = 0xd8, ATOM_FORMAT_3 = 0xf8, ATOM_FORMAT_6 = 0xc0,
};
enum { ASYNC_ZEROS = 11, ASYNC_END = 0x80, OVERFLOW_PAYLOAD = 0x05, CONTINUES = 0x80, SEVEN_BITS = 0x7f };
enum { HAS_INFO_SECTION = BIT(0), HAS_THRESHOLD_SECTION = BIT(3), INFO_COUNTS_CYCLES = BIT(0), CYCLE_MASK = 0xfff };
enum { CONTEXT_AARCH64 = BIT(4), CONTEXT_NON_SECURE = BIT(5), CONTEXT_HAS_ID = BIT(7) };
enum { ADDRESS_FOLLOWS = BIT(0), ADDRESS_IS_ALSO_TARGET = BIT(6) };
// Format 6 has at least three taken atoms, and then one of either kind.
enum { FORMAT_6_FEWEST = 4, FORMAT_6_MOST = 24, FORMAT_6_ENDS_NOT_TAKEN = BIT(5) };
// A short address has bits 2 to 8 in its first byte, and may have bits 9 to 16 in a second.
enum { FIRST_BYTE_SHIFT = 2, SECOND_BYTE_SHIFT = 9, SHORT_ADDRESS_BITS = 17, LONG_TAIL_SHIFT = 16 };

// Formats 5 and 4 each have four fixed patterns of atoms.
static const struct pattern {
    unsigned count, atoms;
    uint8_t header;
} PATTERNS[] = {
    {5, 0x1e, 0xf5}, {5, 0x00, 0xd5}, {5, 0x0a, 0xd6}, {5, 0x15, 0xd7},
    {4, 0x0e, 0xdc}, {4, 0x00, 0xdd}, {4, 0x0a, 0xde}, {4, 0x05, 0xdf},
};

static void put(struct encoder *encoder, uint8_t byte)
{
    encoder->bytes[encoder->size++] = byte;
}

static void put_little_endian(struct encoder *encoder, uint64_t value, int size)
{
    for (int byte = 0; byte < size; byte++)
        put(encoder, value >> 8 * byte);
}

// Writes a value seven bits at a time, as far as the highest bit that is set in `needed`.
static void put_septets(struct encoder *encoder, uint64_t value, uint64_t needed)
{
    for (; needed > SEVEN_BITS; needed >>= 7, value >>= 7)
        put(encoder, value | CONTINUES);
    put(encoder, value & SEVEN_BITS);
}

// Writes the packet that holds most of the oldest atoms, and returns how many it holds.
static unsigned put_atom_packet(struct encoder *encoder, uint32_t atoms, unsigned count)
{
    static const uint8_t SHORT_FORMATS[] = {[1] = ATOM_FORMAT_1, [2] = ATOM_FORMAT_2, [3] = ATOM_FORMAT_3};
    unsigned taken = __builtin_ctz(~atoms), run = taken < count ? taken + 1 : count;

    if (run >= FORMAT_6_FEWEST) {
        put(encoder, ATOM_FORMAT_6 | (taken < count ? FORMAT_6_ENDS_NOT_TAKEN : 0) | (run - FORMAT_6_FEWEST));
        return run;
    }
    for (const struct pattern *pattern = PATTERNS; pattern < PATTERNS + COUNT(PATTERNS); pattern++) {
        if (count >= pattern->count && atoms % BIT(pattern->count) == pattern->atoms) {
            put(encoder, pattern->header);
            return pattern->count;
        }
    }
    if (count >= COUNT(SHORT_FORMATS))
        count = COUNT(SHORT_FORMATS) - 1;
    put(encoder, SHORT_FORMATS[count] | atoms % BIT(count));
    return count;
}

static void put_oldest_atoms(struct encoder *encoder)
{
    unsigned written = put_atom_packet(encoder, encoder->atoms, encoder->atom_count);

    encoder->atoms >>= written;
    encoder->atom_count -= written;
}

static void remember(struct encoder *encoder, uint64_t address)
{
    encoder->addresses[2] = encoder->addresses[1];
    encoder->addresses[1] = encoder->addresses[0];
    encoder->addresses[0] = address;
}

static bool needs_64_bits(const struct encoder *encoder, uint64_t address)
{
    return (address ^ encoder->addresses[0]) >> 32;
}

static void put_long_address(struct encoder *encoder, enum header header, uint64_t address)
{
    put(encoder, header);
    put(encoder, address >> FIRST_BYTE_SHIFT & SEVEN_BITS);
    put(encoder, address >> SECOND_BYTE_SHIFT & SEVEN_BITS);
    put_little_endian(encoder, address >> LONG_TAIL_SHIFT,
                      header == LONG_ADDRESS_64 || header == ADDRESS_WITH_CONTEXT_64 ? 6 : 2);
    remember(encoder, address);
}

// Writes the shortest packet that gives this address.
static void put_address(struct encoder *encoder, uint64_t address)
{
    uint64_t changed = address ^ encoder->addresses[0];

    for (unsigned age = 0; age < COUNT(encoder->addresses); age++) {
        if (encoder->addresses[age] == address) {
            put(encoder, EXACT_MATCH | age);
            remember(encoder, address);
            return;
        }
    }
    if (changed >> SHORT_ADDRESS_BITS) {
        put_long_address(encoder, needs_64_bits(encoder, address) ? LONG_ADDRESS_64 : LONG_ADDRESS_32, address);
        return;
    }
    put(encoder, SHORT_ADDRESS);
    put(encoder, (address >> FIRST_BYTE_SHIFT & SEVEN_BITS) | (changed >> SECOND_BYTE_SHIFT ? CONTINUES : 0));
    if (changed >> SECOND_BYTE_SHIFT)
        put(encoder, address >> SECOND_BYTE_SHIFT);
    remember(encoder, address);
}

static void put_context(struct encoder *encoder, struct context context)
{
    put(encoder, context.level | CONTEXT_AARCH64 | CONTEXT_NON_SECURE | (context.has_id ? CONTEXT_HAS_ID : 0));
    if (context.has_id)
        put_little_endian(encoder, context.id, sizeof context.id);
}

static void start_packet(struct encoder *encoder, enum header header)
{
    encode_waiting(encoder);
    put(encoder, header);
}

static void put_time(struct encoder *encoder, uint64_t time)
{
    put_septets(encoder, time, time ^ encoder->timestamp);
    encoder->timestamp = time;
}

void encode_waiting(struct encoder *encoder)
{
    while (encoder->atom_count)
        put_oldest_atoms(encoder);
    if (encoder->has_target)
        put_address(encoder, encoder->target);
    encoder->has_target = false;
}

void encode_atom(struct encoder *encoder, bool is_taken)
{
    if (encoder->has_target)
        encode_waiting(encoder);
    encoder->atoms |= is_taken << encoder->atom_count;
    if (++encoder->atom_count == FORMAT_6_MOST)
        put_oldest_atoms(encoder);
}

void encode_target(struct encoder *encoder, uint64_t address)
{
    encoder->has_target = true;
    encoder->target = address;
}

void encode_sync(struct encoder *encoder, unsigned cycle_threshold)
{
    encode_waiting(encoder);
    for (int i = 0; i < ASYNC_ZEROS; i++)
        put(encoder, 0);
    put(encoder, ASYNC_END);
    put(encoder, TRACE_INFO);
    put(encoder, HAS_INFO_SECTION | (cycle_threshold ? HAS_THRESHOLD_SECTION : 0));
    put(encoder, cycle_threshold ? INFO_COUNTS_CYCLES : 0);
    if (cycle_threshold)
        put_septets(encoder, cycle_threshold, cycle_threshold);
    memset(encoder->addresses, 0, sizeof encoder->addresses);
    encoder->timestamp = 0;
}

void encode_trace_on(struct encoder *encoder)
{
    start_packet(encoder, TRACE_ON);
}

void encode_overflow(struct encoder *encoder)
{
    start_packet(encoder, EXTENSION);
    put(encoder, OVERFLOW_PAYLOAD);
}

void encode_full_address(struct encoder *encoder, uint64_t address)
{
    encode_waiting(encoder);
    put_long_address(encoder, LONG_ADDRESS_64, address);
}

void encode_context(struct encoder *encoder, struct context context)
{
    start_packet(encoder, CONTEXT);
    put_context(encoder, context);
}

void encode_address_with_context(struct encoder *encoder, uint64_t address, struct context context)
{
    encode_waiting(encoder);
    put_long_address(encoder, needs_64_bits(encoder, address) ? ADDRESS_WITH_CONTEXT_64 : ADDRESS_WITH_CONTEXT_32, address);
    put_context(encoder, context);
}

void encode_exception(struct encoder *encoder, enum exception_type type, uint64_t return_address)
{
    start_packet(encoder, EXCEPTION);
    put(encoder, type << 1 | ADDRESS_FOLLOWS);
    put_address(encoder, return_address);
}

void encode_short_exception(struct encoder *encoder, enum exception_type type, uint64_t return_address)
{
    encoder->has_target = false;
    start_packet(encoder, EXCEPTION);
    put(encoder, type << 1 | ADDRESS_IS_ALSO_TARGET);
    put_address(encoder, return_address);
}

void encode_exception_return(struct encoder *encoder)
{
    start_packet(encoder, EXCEPTION_RETURN_PACKET);
}

void encode_timestamp(struct encoder *encoder, uint64_t time)
{
    start_packet(encoder, TIMESTAMP);
    put_time(encoder, time);
}

void encode_timestamp_with_cycles(struct encoder *encoder, uint64_t time, uint64_t cycles)
{
    start_packet(encoder, TIMESTAMP_WITH_CYCLES);
    put_time(encoder, time);
    put_septets(encoder, cycles & CYCLE_MASK, cycles & CYCLE_MASK);
}

void encode_cycle_count(struct encoder *encoder, uint64_t cycles_over_threshold)
{
    start_packet(encoder, CYCLE_COUNT_FORMAT_1);
    put_septets(encoder, cycles_over_threshold & CYCLE_MASK, cycles_over_threshold & CYCLE_MASK);
}
