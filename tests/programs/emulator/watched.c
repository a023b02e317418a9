/* Touches `area` in every way that a watchpoint must see. The argument names the function to run. */
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

/* Tests watch area.word, which is in the middle of a block of DC ZVA. */
volatile struct {
    uint64_t before[3], word, after[124];
} area __attribute__((aligned(1024)));
volatile uint64_t sink;
static int pipe_ends[2];

void done(void) {}

void bump(void) {
    area.word += 1;
    sink = 1;
}

void plain(void) {
    area.before[2] = 1;
    area.word = 2;
    area.after[0] = 3;
    area.word = 2;
    ((volatile uint8_t *)&area.word)[7] = 4;
    sink = area.word;
    area.word = 10;
    bump();
    bump();
    sink = 2;
}

#ifdef __aarch64__
/* The instructions after each access would hide it, if the stop came late. */
#define ACCESS(code)                                                                                                   \
    asm volatile(".arch armv8.1-a\n mov x0, %0\n" code "\n add x1, x1, 1\n add x1, x1, 1"                              \
                 :                                                                                                     \
                 : "r"(&area.word)                                                                                     \
                 : "x0", "x1", "x2", "x3", "x4", "x5", "v0", "v1", "cc", "memory")

void stores(void) {
    ACCESS("mov x1, 1\n stp xzr, x1, [x0, -8]");
    ACCESS("mov x1, 2\n stp x1, xzr, [x0], 16");
    ACCESS("movi v0.16b, 3\n stur q0, [x0, -15]");
    ACCESS("movi v1.16b, 4\n sub x0, x0, 24\n stp q0, q1, [x0]");
    ACCESS("movi v0.16b, 5\n sub x0, x0, 24\n st2 {v0.16b, v1.16b}, [x0]");
    ACCESS("add x0, x0, 24\n dc zva, x0");
    ACCESS("mov x1, 7\n ldadd x1, x2, [x0]");
    ACCESS("mov x1, 8\n swp x1, x2, [x0]");
    ACCESS("mov x1, 8\n mov x2, 9\n cas x1, x2, [x0]");
    ACCESS("sub x0, x0, 8\n ldp x2, x3, [x0]\n mov x4, 0\n mov x5, 10\n casp x2, x3, x4, x5, [x0]");
    ACCESS("orr x0, x0, 0x0f00000000000000\n mov x1, 11\n str x1, [x0]");
    ACCESS("orr x0, x0, 0x0f00000000000000\n dc zva, x0");
}

void loads(void) {
    ACCESS("ldr x1, [x0, -8]\n ldr x1, [x0, 8]\n str xzr, [x0]\n dc zva, x0\n prfm pldl1keep, [x0]");
    ACCESS("ldr x0, [x0]");
    ACCESS("ldp x1, x2, [x0, -8]");
    ACCESS("ldur q0, [x0, -15]");
    ACCESS("sub x0, x0, 24\n ld2 {v0.16b, v1.16b}, [x0]");
    ACCESS("ldadd xzr, x2, [x0]");
    ACCESS("orr x0, x0, 0x0f00000000000000\n ldrb w1, [x0, 7]");
}

void exclusive(void) {
    ACCESS("1: ldxr x1, [x0]\n add x1, x1, 1\n stxr w2, x1, [x0]\n cbnz w2, 1b");
    ACCESS("mov x1, 5\n str x1, [x0]\n 1: ldxr x1, [x0]\n add x1, x1, 1\n stxr w2, x1, [x0]\n cbnz w2, 1b");
}

void scalable(void) {
    ACCESS(".arch armv8.2-a+sve\n ptrue p0.b\n mov z0.b, 1\n st1b z0.b, p0, [x0]");
    ACCESS(".arch armv8.2-a+sve\n ptrue p0.d\n mov z0.d, 2\n mov x1, 64\n sub x0, x0, 512\n st1d z0.d, p0, [x0, x1, lsl 3]");
    ACCESS(".arch armv8.2-a+sve\n ptrue p0.d\n mov z0.d, 3\n mov z1.d, x0\n st1d z0.d, p0, [z1.d]");
    ACCESS(".arch armv8.2-a+sve\n ptrue p0.b\n ld1b z0.b, p0/z, [x0]");
}

/* SETP, SETM and SETE [x0]!, x1!, x2, and then CPYP, CPYM and CPYE [x0]!, [x2]!, x1!. */
void copies(void) {
    ACCESS("sub x0, x0, 24\n mov x1, 100\n mov x2, 1\n .inst 0x19c20420, 0x19c24420, 0x19c28420");
    ACCESS("add x2, x0, 512\n mov x1, 100\n .inst 0x1d020420, 0x1d420420, 0x1d820420");
}

/* The handler runs as the call returns, and the call has cleared the word by then. */
static void on_signal(int number) {
    sink = number;
}

void signalled(void) {
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGUSR1);
    signal(SIGUSR1, on_signal);
    sigprocmask(SIG_BLOCK, &set, NULL);
    raise(SIGUSR1);
    syscall(SYS_rt_sigprocmask, SIG_UNBLOCK, &set, &area.word, sizeof area.word);
}
#endif

void calls(void) {
    struct iovec parts[] = {{(void *)&area.word, 1}};
    write(pipe_ends[1], "\1\2\3", 3);
    read(pipe_ends[0], (void *)&area.after, 1);
    read(pipe_ends[0], (void *)&area.word, 1);
    readv(pipe_ends[0], parts, 1);
}

static void *add(void *amount) {
    for (int i = 0; i < 200000; i++)
        sink++;
    __atomic_fetch_add(&area.word, (uintptr_t)amount, __ATOMIC_SEQ_CST);
    return NULL;
}

static void *add_when_told(void *amount) {
    read(pipe_ends[0], &(char){0}, 1);
    return add(amount);
}

static pthread_t waiter;

/* One thread is older than the watchpoint, and one is younger. */
void threads(void) {
    pthread_t young;
    pthread_create(&young, NULL, add, (void *)1);
    pthread_join(young, NULL);
    write(pipe_ends[1], "", 1);
    pthread_join(waiter, NULL);
}

void forks(void) {
    if (fork() == 0) {
        area.word = 1;
        _exit(write(pipe_ends[1], "\7", 1) != 1);
    }
    char byte;
    read(pipe_ends[0], &byte, 1);
    area.word = byte;
}

volatile char many[2048];

void scattered(void) {
    many[1801] = 1;
    many[1800] = 2;
    many[0] = 3;
}

#define CASE(name) strcmp(argv[1], #name) == 0 ? name:

int main(int argc, char **argv) {
    pipe(pipe_ends);
    /* With a second thread, QEMU makes atomic accesses in another way. */
    if (argc > 2)
        pthread_create(&waiter, NULL, add_when_told, (void *)10);
    void (*chosen)(void) = CASE(plain) CASE(calls) CASE(threads) CASE(forks) CASE(scattered)
#ifdef __aarch64__
        CASE(stores) CASE(loads) CASE(exclusive) CASE(scalable) CASE(copies) CASE(signalled)
#endif
        NULL;
    chosen();
    done();
    return 0;
}
