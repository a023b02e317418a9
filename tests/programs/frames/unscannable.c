/* A function with no unwind table, as in musl. GDB's scan of its prologue stops at the load, before x30 is saved. */
#include "marks.h"

__asm__(".text\n.type relay, %function\nrelay:\nsub sp, sp, 48\nldr x1, [sp]\nstp x29, x30, [sp, 32]\nblr x0\n"
        "ldp x29, x30, [sp, 32]\nadd sp, sp, 48\nret\n.size relay, . - relay");
void relay(void (*callback)(void));

NOINLINE void callback(void)
{
    sink++;
    done();
}

int main(void)
{
    relay(callback);
    sink++;
}
