/* Crashes in a signal handler, below frames of its own and of the C library. */
#include <alloca.h>
#include <signal.h>
#include <stdlib.h>

#include "marks.h"

static volatile int *volatile nowhere;

NOINLINE int leaf(int n) { return 3 * n + sink; }

NOINLINE void on_signal(int number) { *nowhere = leaf(number); }

NOINLINE int compare(const void *a, const void *b)
{
    if (leaf(*(const int *)a) == 0 || leaf(*(const int *)b) == 0)
        raise(SIGUSR1);
    return *(const int *)a - *(const int *)b;
}

NOINLINE int sort(int depth)
{
    int *numbers = alloca((depth + 4) * sizeof *numbers);
    if (depth > 0)
        return sort(depth - 1) * leaf(depth);
    for (int i = 0; i < 4; i++)
        numbers[i] = 3 - i;
    qsort(numbers, 4, sizeof *numbers, compare);
    return numbers[0];
}

int main(void)
{
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = on_signal, .sa_flags = SA_SIGINFO}, NULL);
    begin();
    return sort(2) + 1;
}
