/* A callee overwrites its saved x29 with a number that neither the trace nor the core has. Its caller survives that. */

#include <unistd.h>

void framed(void);

void spoil(void) {
    *(long *)__builtin_frame_address(0) = getpid();
}

asm(".text\n.type framed, %function\nframed:\n.cfi_startproc\n"
    "stp x29, x30, [sp, #-16]!\n.cfi_def_cfa_offset 16\n.cfi_offset 29, -16\n.cfi_offset 30, -8\n"
    "mov x29, sp\n.cfi_def_cfa_register 29\nbl spoil\nnop\n.cfi_def_cfa_register 31\n"
    "ldp x29, x30, [sp], #16\n.cfi_def_cfa_offset 0\n.cfi_restore 29\n.cfi_restore 30\nret\n.cfi_endproc\n"
    ".size framed, . - framed");

/* Leaves nothing of those frames for the core. */
void wipe(void) {
    volatile char bytes[256] = {0};
}

int main(void) {
    framed();
    wipe();
    return *(volatile int *)0;
}
