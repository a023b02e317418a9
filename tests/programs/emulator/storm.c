/* Threads come and go, contend for a lock and take timer signals, all while calling visit() a known number of times. */
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/time.h>

enum { WAVES = 5, THREADS = 6, VISITS = 10 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_int alarms;
static int visits;

static void on_alarm(int signal) {
    alarms++;
}

void visit(void) {
    visits++;
}

static void *work(void *unused) {
    for (int i = 0; i < VISITS; i++) {
        pthread_mutex_lock(&lock);
        visit();
        for (volatile int delay = 0; delay < 3000; delay++) {}
        pthread_mutex_unlock(&lock);
    }
    return 0;
}

int main(void) {
    signal(SIGALRM, on_alarm);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 20000}, {0, 1000}}, 0);
    for (int wave = 0; wave < WAVES; wave++) {
        pthread_t threads[THREADS];
        for (int i = 0; i < THREADS; i++)
            pthread_create(&threads[i], 0, work, 0);
        for (int i = 0; i < THREADS; i++)
            pthread_join(threads[i], 0);
    }
    while (!alarms) {}
    return visits != WAVES * THREADS * VISITS;
}
