/* Does something again and again that might call for a snapshot each time: repeats NAME */
#include <net/if.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

enum { ROUNDS = 5, LARGE = 80 << 20 };

static pthread_t first;

static void on_signal(int number) {}

static void take_signals(int flags) {
    for (int round = 0; round < ROUNDS; round++) {
        sigaction(SIGUSR1, &(struct sigaction){.sa_handler = on_signal, .sa_flags = flags}, NULL);
        raise(SIGUSR1);
    }
}

static void *outlive(void *unused) {
    pthread_join(first, NULL);
    /* QEMU's own thread ends a little after the join. */
    usleep(20000);
    take_signals(0);
    exit(0);
}

/* etmdb's table lacks this request, and the process is too large to compare before and after it. */
static void make_undescribed_calls(void) {
    static char large[LARGE];
    int inet = socket(AF_INET, SOCK_DGRAM, 0);
    for (int page = 0; page < LARGE; page += 4096)
        large[page] = 1;
    for (int round = 0; round < ROUNDS; round++) {
        ioctl(inet, SIOCGIFCONF, &(struct ifconf){4096, {large}});
        usleep(20000);
    }
}

int main(int argc, char **argv) {
    if (!strcmp(argv[1], "one_shot_handlers")) {
        take_signals(SA_RESETHAND);
    } else if (!strcmp(argv[1], "handlers_after_main")) {
        first = pthread_self();
        pthread_create(&(pthread_t){0}, NULL, outlive, NULL);
        pthread_exit(NULL);
    } else {
        make_undescribed_calls();
    }
    return 0;
}
