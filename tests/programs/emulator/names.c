/* Two threads name themselves. One then exits, and the other is still there when the process does. */
#include <pthread.h>
#include <sys/prctl.h>
#include <unistd.h>

static pthread_barrier_t named;

static void *leave(void *unused) {
    prctl(PR_SET_NAME, "leaver");
    return unused;
}

static void *stay(void *unused) {
    prctl(PR_SET_NAME, "stayer");
    pthread_barrier_wait(&named);
    pause();
    return unused;
}

int main(void) {
    pthread_t thread;
    pthread_create(&thread, 0, leave, 0);
    pthread_join(thread, 0);
    pthread_barrier_init(&named, 0, 2);
    pthread_create(&thread, 0, stay, 0);
    pthread_barrier_wait(&named);
    return 0;
}
