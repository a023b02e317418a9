// SPDX-License-Identifier: GPL-2.0-or-later
// Makes a CPU that spins give way on the host. The CPU that it waits for may be a thread that the host is not running.

#include <unistd.h>

#include "cpu.h"

enum { SPINS_PER_NAP = 500, NAP_MICROSECONDS = 20 };
#define YIELD 0xd503203f
#define WFE 0xd503205f

static void spin(UNUSED unsigned cpu, UNUSED void *data)
{
    static _Thread_local unsigned spins;

    if (++spins % SPINS_PER_NAP == 0)
        usleep(NAP_MICROSECONDS);
}

void watch_for_spinning(void *translation)
{
    for (size_t i = 0; i < qemu_plugin_tb_n_insns(translation); i++) {
        void *instruction = qemu_plugin_tb_get_insn(translation, i);
        uint32_t opcode = 0;

        qemu_plugin_insn_data(instruction, &opcode, sizeof opcode);
        if (opcode == YIELD || opcode == WFE)
            qemu_plugin_register_vcpu_insn_exec_cb(instruction, spin, READS_NOTHING, NULL);
    }
}
