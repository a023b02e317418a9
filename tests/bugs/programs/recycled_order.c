/* cause: uninitialised. A new order keeps the coupon of whatever had its memory before. */
#include <string.h>

#include "busy.h"

struct order {
    long item, count;
    const int *coupon;
};

static const int *volatile discount;

static OPAQUE void log_line(void) {
    char *volatile line = malloc(sizeof(struct order));
    memset(line, '#', sizeof(struct order));
    free(line);
}

static OPAQUE struct order *new_order(void) {
    return malloc(sizeof(struct order)); /* allocated */
}

static OPAQUE void price(const struct order *order) {
    discount = order->coupon; /* used */
}

int main(void) {
    log_line();
    price(new_order());
    return busy() - *discount;
}
