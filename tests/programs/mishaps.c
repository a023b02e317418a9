// Ends in the way that its first argument names.

#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

int handled;
__thread int own = 1;
char untouched[1 << 24];
static pthread_barrier_t barrier;

static void on_signal(int signal)
{
    handled = 1;
    if (signal == SIGSEGV)
        _exit(7);
}

static void *bystander(void *unused)
{
    own = 2;
    pthread_barrier_wait(&barrier);
    pause();
    return unused;
}

static void fall_over(int *nowhere)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    *nowhere = 1;
}

static void crash(void)
{
    pthread_t thread;
    pthread_barrier_init(&barrier, NULL, 2);
    pthread_create(&thread, NULL, bystander, NULL);
    pthread_barrier_wait(&barrier);
    own = 41;
    fall_over(NULL);
}

static int wait_for(const char *file)
{
    puts("waiting");
    fflush(stdout);
    while (access(file, F_OK) != 0)
        usleep(50000);
    puts("done");
    return 5;
}

// The child runs `program`, and then the parent calls into `library`.
static int spawn(const char *program, const char *library)
{
    if (fork() == 0)
        _exit(execl(program, program, NULL));
    wait(NULL);
    void (*remember)(int) = (void (*)(int))dlsym(dlopen(library, RTLD_NOW), "remember");
    remember(1);
    return 0;
}

int main(int argc, char **argv)
{
    const char *mode = argc > 1 ? argv[1] : "";
    signal(SIGSEGV, on_signal);
    signal(SIGUSR1, on_signal);
    if (strcmp(mode, "crash") == 0)
        crash();
    if (strcmp(mode, "usr1") == 0)
        raise(SIGUSR1);
    if (strcmp(mode, "hang") == 0)
        return wait_for(argv[2]);
    if (strcmp(mode, "spawn") == 0)
        return spawn(argv[2], argv[3]);
    return 3 + handled;
}
