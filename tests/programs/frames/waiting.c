/* The main thread waits while another changes its variables, and some code. */
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include "marks.h"

int calls;
unsigned *code;

NOINLINE void hit(int round) {}

static void *work(void *total)
{
    usleep(200000);
    for (int round = 0; round < 5; round++) {
        *(int *)total += 10;
        calls++;
        code[0] = 0x52800000 | round << 5; /* mov w0, #round */
        code[1] = 0xd65f03c0;              /* ret */
        __builtin___clear_cache(code, code + 2);
        hit(((int (*)(void))code)());
    }
    return 0;
}

int main(void)
{
    int total = 0;
    pthread_t thread;
    code = mmap(0, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    pthread_create(&thread, 0, work, &total);
    pthread_join(thread, 0);
    done();
}
