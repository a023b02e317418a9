/* A second thread sets thread-local variables, and crashes with an argument in a floating-point register. */
#include <errno.h>
#include <pthread.h>

__thread int own = 7;
int *volatile nowhere;

int twice(int n) { return 2 * n; }

__attribute__((noipa)) double crash(double half) { return *nowhere + half; }

void *work(void *unused)
{
    own = 42;
    errno = EDOM;
    own = crash(0.5);
    return unused;
}

int main(void)
{
    pthread_t thread;
    pthread_create(&thread, 0, work, 0);
    return pthread_join(thread, 0);
}
