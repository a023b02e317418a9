/* Uses descriptors, signals or children in the way that its argument names, and prints what it finds. */
#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

static volatile sig_atomic_t caught, value;

static void on_signal(int number, siginfo_t *info, void *context) {
    caught = number;
    value = info->si_value.sival_int;
}

static int handle(int number) {
    return sigaction(number, &(struct sigaction){.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO}, NULL);
}

/* A signal makes the emulator's stub speak, which shows whether it still can. */
static void check_in(void) {
    handle(SIGUSR1);
    raise(SIGUSR1);
    printf("caught %d, next descriptor %d\n", caught, open("/dev/null", O_RDONLY));
}

static void list_descriptors(int closes) {
    DIR *directory = opendir("/proc/self/fd");
    for (struct dirent *entry; (entry = readdir(directory));) {
        int descriptor = atoi(entry->d_name);
        printf("%s ", entry->d_name);
        if (closes && descriptor > 2 && descriptor != dirfd(directory))
            close(descriptor);
    }
    closedir(directory);
}

static void use_every_descriptor(void) {
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = limit.rlim_max = 100;
    setrlimit(RLIMIT_NOFILE, &limit);
    for (int descriptor = 3; descriptor < 100; descriptor++)
        dprintf(dup2(STDOUT_FILENO, descriptor), "%d ", descriptor);
}

static void use_every_signal(void) {
    /* QEMU has no host signals left for the last few. */
    for (int number = 1; number <= 60; number++) {
        caught = value = 0;
        if (handle(number) == 0)
            sigqueue(getpid(), number, (union sigval){.sival_int = 1000 + number});
        printf("%d: %d %d\n", number, caught, value);
    }
}

static void *spin(void *unused) {
    for (;;) {}
}

/* The other thread has lost its turn whenever this one runs. */
static void signal_a_busy_thread(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, spin, NULL);
    for (int *number = (int[]){SIGTRAP, SIGSTKFLT, SIGTERM, SIGRTMIN, 0}; *number; number++) {
        handle(*number);
        pthread_sigqueue(thread, *number, (union sigval){.sival_int = 1000 + *number});
        while (value != 1000 + *number)
            usleep(100);
        printf("%d ", caught);
    }
}

static void list_inherited_signals(void) {
    sigset_t blocked;
    sigprocmask(SIG_BLOCK, NULL, &blocked);
    for (int number = 1; number < 32; number++) {
        struct sigaction action;
        sigaction(number, NULL, &action);
        printf("%d: %d %d\n", number, action.sa_handler == SIG_IGN, sigismember(&blocked, number));
    }
}

/* Leaves a daemon, which copies a line from the pipe that `path` names once someone opens it. */
static void leave_daemon(const char *path) {
    char line[32];
    if (daemon(1, 1) == 0 && fgets(line, sizeof line, fopen(path, "r")))
        printf("the daemon read %s", line);
}

int main(int argc, char **argv) {
    const char *way = argv[1];
    setvbuf(stdout, NULL, _IONBF, 0);
    if (strcmp(way, "list") == 0)
        list_descriptors(0);
    if (strcmp(way, "close-listed") == 0)
        list_descriptors(1);
    if (strcmp(way, "close") == 0)
        for (int descriptor = 3; descriptor < 100; descriptor++)
            printf("%d ", close(descriptor));
    if (strcmp(way, "close-range") == 0)
        printf("%d ", close_range(3, ~0u, 0));
    if (strcmp(way, "closefrom") == 0)
        closefrom(3);
    if (strcmp(way, "dup2") == 0)
        use_every_descriptor();
    if (strcmp(way, "child") == 0 && fork() > 0)
        wait(NULL);
    if (strcmp(way, "exec") == 0)
        execl("/bin/ls", "ls", "/proc/self/fd", (char *)0);
    if (strcmp(way, "signals") == 0)
        use_every_signal();
    if (strcmp(way, "thread") == 0)
        signal_a_busy_thread();
    if (strcmp(way, "inherited") == 0)
        list_inherited_signals();
    if (strcmp(way, "fatal") == 0)
        raise(SIGSTKFLT);
    if (strcmp(way, "daemon") == 0)
        leave_daemon(argv[2]);
    check_in();
    return 7;
}
