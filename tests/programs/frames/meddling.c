/* For a debugger to change: sets a flag three times, and then raises a signal that it counts. */
#include <signal.h>

#include "marks.h"

volatile int flag, signals;

static void count(int number) { signals += number; }

NOINLINE int leaf(int value) { return 2 * value; }
NOINLINE int branch(int value) { return leaf(value) + 1; }

int main(void)
{
    signal(SIGUSR1, count);
    signal(SIGUSR2, count);
    flag = 1;
    begin();
    flag = 0;
    flag = 2;
    done();
    raise(SIGUSR1);
    return signals;
}
