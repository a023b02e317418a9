/* cause: null-pointer. Another thread clears the settings, and fails to load new ones. */
#include <pthread.h>

#include "busy.h"

struct settings {
    int verbosity, retries;
};

static struct settings defaults = {1, 3};
static struct settings *volatile current = &defaults;

static void *reload(void *unused) {
    current = NULL; /* stored */
    return unused;
}

int main(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, reload, NULL);
    pthread_join(thread, NULL);
    return busy() + current->retries;
}
