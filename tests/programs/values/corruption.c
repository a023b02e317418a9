/* Overwrites a field of a heap object in the way that its argument names, works on, and then checks it. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct order {
    char note[8];
    long quantity;
};

static struct order *order;
static int rate = 3;

static void annotate(char *note, const char *text) {
    while (*text)
        *note++ = *text++;
}

static void *meddle(void *target) {
    *(long *)target = -7;
    return NULL;
}

static double price(long quantity, double unit) {
    double total = quantity * unit;
    return total;
}

static long work(long rounds) {
    long sum = 0;
    for (long round = 0; round < rounds; round++)
        sum += round * rate;
    return sum;
}

static void check(void) {
    if (order->quantity != 5)
        abort();
}

int main(int argc, char **argv) {
    printf("%s\n", argv[1]);
    order = malloc(sizeof *order);
    order->quantity = 5;
    price(order->quantity, 1.5);
    if (strcmp(argv[1], "overflow") == 0)
        annotate(order->note, "too long!");
    if (strcmp(argv[1], "thread") == 0) {
        pthread_t thread;
        pthread_create(&thread, NULL, meddle, &order->quantity);
        pthread_join(thread, NULL);
    }
    if (strcmp(argv[1], "read") == 0) {
        int ends[2];
        pipe(ends);
        write(ends[1], "0123456789", 10);
        read(ends[0], order->note, 100);
    }
    if (strcmp(argv[1], "global") == 0)
        rate = 4;
    work(atol(argv[2]));
    if (rate == 4)
        abort();
    check();
}
