/* cause: assertion. An order takes more than there is, which only a later audit notices. */
#include <assert.h>

#include "busy.h"

static int stock[4] = {5, 5, 5, 5};

static OPAQUE void take(int item, int count) {
    stock[item] -= count; /* stored */
}

static OPAQUE void audit(void) {
    for (int item = 0; item < 4; item++)
        assert(stock[item] >= 0); /* raised */
}

int main(void) {
    take(2, 7);
    take(1, 3);
    busy();
    audit();
    return 0;
}
