/* Variables whose first values a test falsifies, as if something had changed them unseen. */
#include "finish.h"

volatile long copied = 5, tested = 5, never_used[1024] = {[512] = 5};
volatile long copy, other;

int main(void) {
    other = 7;
    copy = copied + 1;
    if (tested == 5)
        tested = 0;
    finish(1);
}
