/* The second thread faults while the first waits for it. */

#include <pthread.h>

void prepare(void) {}

void *worker(void *null)
{
    prepare();
    return *(void **)null;
}

int main(void)
{
    pthread_t thread;
    pthread_create(&thread, 0, worker, 0);
    return pthread_join(thread, 0);
}
