/*
 * Lets etmdb see the end of the process coming, so that it can take a last snapshot.
 *
 * The stub can read registers only while a thread is in it, and a call to exit_group cannot be put off once it has been
 * made. So the thread is stopped when code that looks like such a call is translated, which is just before it runs.
 */
#include "plugin.h"

enum { PAGE = 4096, SVC = (int)0xd4000001, FURTHEST_MOVE = 8, MOST_SITES = 64 };

/* Returns whether an instruction is a MOVZ of this number to w8 or x8. */
static bool moves_to_x8(uint32_t opcode, uint32_t number) {
    return (opcode & 0x7fffffff) == (0x52800008 | number << 5);
}

/* Returns whether this is the first time that an address is asked about. QEMU may translate it again after any stop. */
static bool is_new_site(uint64_t address) {
    static uint64_t sites[MOST_SITES];
    for (size_t i = 0; i < MOST_SITES; i++) {
        if (sites[i] == address)
            return false;
        if (sites[i] == 0) {
            sites[i] = address;
            return true;
        }
    }
    return false;
}

void ending_note_block(uint64_t address, const uint32_t *last) {
    if (!shared[STOPS_BEFORE_EXIT] || *last != (uint32_t)SVC)
        return;
    /* The move may be in an earlier block, as it is in a page that has a breakpoint. */
    for (size_t back = 1; back <= FURTHEST_MOVE && 4 * back <= address % PAGE; back++) {
        uint32_t opcode = *(last - back);
        if ((moves_to_x8(opcode, NR_EXIT_GROUP) || moves_to_x8(opcode, NR_EXIT)) && is_new_site(address)) {
            shared[EXIT_SITE] = address;
            shared[EXIT_SITE + 1] = address >> 32;
            stop_self();
            return;
        }
    }
}

void ending_note_action(uint64_t signal, uint64_t action) {
    enum { GUEST_SIG_DFL = 0 };
    uint64_t handler;
    if (signal - 1 >= 64 || read_guest(action, &handler, sizeof handler) != sizeof handler)
        return;
    _Atomic uint32_t *word = &shared[HANDLED + (signal - 1) / 32];
    uint32_t bit = 1u << (signal - 1) % 32;
    /* A handler for one signal only counts too. A snapshot before each would let the next come before it is set again. */
    if (handler != GUEST_SIG_DFL)
        *word |= bit;
    else
        *word &= ~bit;
}
