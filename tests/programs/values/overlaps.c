/* Threads whose lives or system calls overlap something else. Each case then calls checkpoint: overlaps NAME */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

long balance, word, seen;
static int ends[2];
static volatile pid_t newest;

void checkpoint(void) {}

void *start(void *unused) {
    static int threads;
    newest = gettid();
    /* One thread's calls must not pass for another's. */
    close(-++threads);
    balance += 1000;
    return NULL;
}

static void run_thread(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, start, NULL);
    pthread_join(thread, NULL);
}

/* Starts threads until one has the ID of the one before. etmdb must be the first process of its own PID namespace. */
static void reuse_id(void) {
    if (getppid() != 1)
        exit(1);
    run_thread();
    for (pid_t older = 0; older != newest; run_thread()) {
        older = newest;
        balance = 0;
        int last = open("/proc/sys/kernel/ns_last_pid", O_WRONLY);
        if (dprintf(last, "%d", older - 1) < 0)
            exit(1);
        close(last);
    }
}

void *receive(void *unused) {
    newest = gettid();
    read(ends[0], &word, sizeof word);
    return NULL;
}

/* Returns once the newest thread sleeps in a call to read from the pipe. */
static void wait_until_blocked(void) {
    for (unsigned long descriptor = 0; descriptor != ends[0]; usleep(1000)) {
        char path[64];
        snprintf(path, sizeof path, "/proc/self/task/%d/syscall", newest);
        FILE *file = fopen(path, "r");
        if (file) {
            fscanf(file, "%*d %lx", &descriptor);
            fclose(file);
        }
    }
}

void while_blocked(void) {}

/* Has a thread read 3 into `word`, which holds 1. While that waits, this thread loads the word, or stores 2 there. */
static void block(int stores) {
    pthread_t thread;
    pipe(ends);
    word = 1;
    pthread_create(&thread, NULL, receive, NULL);
    wait_until_blocked();
    if (stores)
        word = 2;
    else
        seen = word;
    while_blocked();
    write(ends[1], &(long){3}, sizeof word);
    pthread_join(thread, NULL);
}

int main(int argc, char **argv) {
    if (!strcmp(argv[1], "reuse_id"))
        reuse_id();
    else if (!strcmp(argv[1], "one_thread"))
        run_thread();
    else
        block(!strcmp(argv[1], "store_while_blocked"));
    checkpoint();
    balance = 0;
    abort();
}
