/* Writes code, runs it, and writes code of another shape over it. */
#include <stdint.h>
#include <sys/mman.h>

enum { MOV_W0_0 = 0x52800000, ADD_W0_1 = 0x11000400, SKIP_NEXT = 0x14000002, RET = 0xd65f03c0 };

int main(void) {
    uint32_t *code = mmap(0, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    int total = 0;
    for (int round = 1; round <= 5; round++) {
        uint32_t *end = code;
        *end++ = MOV_W0_0;
        for (int i = 0; i < round; i++)
            *end++ = ADD_W0_1;
        *end++ = SKIP_NEXT;
        *end++ = ADD_W0_1;
        *end++ = RET;
        __builtin___clear_cache((char *)code, (char *)end);
        total += ((int (*)(void))code)();
    }
    munmap(code, 4096);
    return total != 15;
}
