/* Stores a balance, asks one thing of the kernel or the C library, and later wipes the balance: one_call NAME */
#define _GNU_SOURCE
#include <locale.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

long *balance;
/* What the call has written, if anything. */
char text[32];

void checkpoint(void) {}

static void handle(int number) {
    strcpy(text, "handled");
}

/* Lets two signals with one handler in at once, so that the second comes before the handler's first instruction. */
static int take_two_signals(void) {
    sigset_t all, before;
    sigfillset(&all);
    signal(SIGURG, handle);
    signal(SIGWINCH, handle);
    sigprocmask(SIG_BLOCK, &all, &before);
    return raise(SIGURG) == 0 && raise(SIGWINCH) == 0 && sigprocmask(SIG_SETMASK, &before, NULL) == 0;
}

/* Returns whether the call worked. */
static int call(const char *name, int socket) {
    struct iovec parts[] = {{text, 2}, {text + 2, 3}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = 2};
    socklen_t length = sizeof(int);
    if (!strcmp(name, "setlocale"))
        return setlocale(LC_ALL, "C.UTF-8") != NULL;
    if (!strcmp(name, "signal"))
        return signal(SIGUSR1, handle) != SIG_ERR && raise(SIGUSR1) == 0;
    if (!strcmp(name, "two_signals"))
        return take_two_signals();
    if (!strcmp(name, "readv"))
        return readv(socket, parts, 2) == 5;
    if (!strcmp(name, "recvmsg"))
        return recvmsg(socket, &message, 0) == 5;
    if (!strcmp(name, "getsockopt"))
        return getsockopt(socket, SOL_SOCKET, SO_TYPE, text, &length) == 0;
    if (!strcmp(name, "tcgetpgrp"))
        return tcgetpgrp(socket) == -1;
    if (!strcmp(name, "getgroups"))
        return getgroups(0, NULL) >= 0;
    if (!strcmp(name, "prctl"))
        return prctl(PR_SET_NAME, "renamed") == 0 && prctl(PR_GET_NAME, text) == 0;
    if (!strcmp(name, "system"))
        return system("exit 0") == 0;
    double angle = 1.5;
    for (int round = 0; round < 500; round++) {
        angle = sin(angle) + 1.1;
        snprintf(text, sizeof text, "%.3f", angle);
    }
    return !strcmp(name, "sin");
}

int main(int argc, char **argv) {
    int sockets[2];
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) || write(sockets[0], "hello", 5) != 5)
        return 1;
    balance = malloc(sizeof *balance);
    *balance = 1000;
    if (!call(argv[1], sockets[1]))
        return 1;
    /* This address depends on what malloc remembers from before the call. */
    *(long *)malloc(24) = 1;
    checkpoint();
    *balance = 0;
    memset(text, 0, sizeof text);
    abort();
}
