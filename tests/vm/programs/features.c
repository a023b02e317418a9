// Gives a debugger something to do. The first argument names the part to run.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define NOIPA __attribute__((noipa))

enum { WORKERS = 3, HITS_EACH = 8 };

__thread int own = 7;
int total, signals;
volatile int released;
// `value` straddles two doublewords.
volatile struct __attribute__((packed, aligned(8))) {
    char before[6];
    int value;
    char after;
} odd;

NOIPA void done(void)
{
}

NOIPA int add(int a, int b)
{
    return a + b;
}

NOIPA double halve(double x)
{
    return x / 2;
}

NOIPA void hit(void)
{
    __atomic_fetch_add(&total, 1, __ATOMIC_SEQ_CST); // One line, with an exclusive loop in it.
}

NOIPA int inner(void)
{
    return add(1, 2) + 1;
}

NOIPA int outer(void)
{
    return inner() + 1;
}

static void count(int signal)
{
    (void)signal;
    __atomic_fetch_add(&signals, 1, __ATOMIC_SEQ_CST);
}

static int plain(void)
{
    outer();
    hit();
    odd.before[5] = odd.after = 1;
    odd.value = 0x11223344;
    total += odd.value == 0;
    done();
    return 42;
}

static int take_signals(void)
{
    int numbers[] = {SIGUSR1, SIGUSR2, SIGALRM, SIGRTMIN + 6};
    for (int i = 0; i < 4; i++) {
        signal(numbers[i], count);
        sigqueue(getpid(), numbers[i], (union sigval){.sival_int = 100 + i});
    }
    done();
    abort();
}

static int idle(void)
{
    signal(SIGUSR1, count);
    puts("idle");
    fflush(stdout);
    while (!released)
        usleep(20000);
    hit();
    odd.value = 1;
    return 10 + signals;
}

static void *work(void *number)
{
    own = (long)number;
    for (int i = 0; i < HITS_EACH; i++) {
        hit();
        raise(SIGUSR1);
    }
    odd.value = own;
    return NULL;
}

static int threads(void)
{
    pthread_t workers[WORKERS];
    signal(SIGUSR1, count);
    for (long i = 0; i < WORKERS; i++)
        pthread_create(&workers[i], NULL, work, (void *)(100 + i));
    for (int i = 0; i < WORKERS; i++)
        pthread_join(workers[i], NULL);
    done();
    return 0;
}

static void *idle_and_exit(void *mask)
{
    pthread_sigmask(SIG_SETMASK, mask, NULL);
    exit(idle());
}

// The idle thread alone takes signals, so it cannot exit before it has counted one.
static int idle_in_thread(void)
{
    pthread_t thread;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_create(&thread, NULL, idle_and_exit, &before);
    return pthread_join(thread, NULL);
}

static void *outlive(void *main_thread)
{
    pthread_join((pthread_t)main_thread, NULL);
    done();
    exit(5);
}

static int leave_early(void)
{
    pthread_t thread;
    pthread_create(&thread, NULL, outlive, (void *)pthread_self());
    // pthread_exit would first index the unwind tables, which makes a long trace.
    return syscall(SYS_exit, 0);
}

static int children(void)
{
    int status, sum = 0;
    if (fork() == 0)
        _exit(add(1, 2));
    wait(&status);
    sum += WIFEXITED(status) ? WEXITSTATUS(status) : 100;
    if (vfork() == 0)
        _exit(add(2, 2));
    wait(&status);
    sum += WIFEXITED(status) ? WEXITSTATUS(status) : 100;
    return add(sum, 0);
}

static int execute(void)
{
    return execl("/proc/self/exe", "features", "crash", NULL);
}

NOIPA void jump(void (*target)(void))
{
    target();
    done();
}

static int crash(void)
{
    jump((void (*)(void))0xdead0000);
    return 0;
}

static int load(void)
{
    void *library = dlopen("./plugin.so", RTLD_NOW);
    ((void (*)(int))dlsym(library, "remember"))(31);
    done();
    dlclose(library);
    done();
    return 0;
}

// Generates `nop; ret`, and later overwrites the NOP with a RET.
static int generate(void)
{
    unsigned *code = mmap(NULL, 8, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    code[0] = 0xd503201f;
    code[1] = 0xd65f03c0;
    __builtin___clear_cache((char *)code, (char *)(code + 2));
    done();
    jump((void (*)(void))code);
    ((void (*)(void))code)();
    code[0] = code[1];
    __builtin___clear_cache((char *)code, (char *)(code + 2));
    jump((void (*)(void))code);
    return 0;
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        int (*run)(void);
    } parts[] = {
        {"plain", plain},     {"signals", take_signals},    {"idle", idle},         {"idle-thread", idle_in_thread},
        {"threads", threads}, {"leave-early", leave_early}, {"children", children}, {"exec", execute},
        {"crash", crash},     {"load", load},               {"generate", generate},
    };
    for (size_t i = 0; argc > 1 && i < sizeof parts / sizeof *parts; i++)
        if (strcmp(argv[1], parts[i].name) == 0)
            return parts[i].run();
    return 2;
}
