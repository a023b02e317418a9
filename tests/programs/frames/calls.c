/* Every ordinary shape of frame. */
#include <alloca.h>
#include <stdlib.h>
#include <string.h>

#include "marks.h"

int without_tables(int (*callback)(int), int n);

NOINLINE int leaf(int n) { return 3 * n + 1; }

static inline __attribute__((always_inline)) int inlined_inner(int n) { return leaf(n) + sink; }

static inline __attribute__((always_inline)) int inlined_outer(int n) { return inlined_inner(n) * inlined_inner(n + 1); }

NOINLINE int recurse(int n)
{
    if (n == 0)
        return inlined_outer(n);
    int below = recurse(n - 1);
    return below * sink + n;
}

NOINLINE int tail_last(int n) { return leaf(n) + 1; }
NOINLINE int tail_middle(int n) { return tail_last(n + 1); }
NOINLINE int tail_first(int n) { return tail_middle(n + 1); }
NOINLINE int tail_indirect(int (*next)(int), int n) { return next(n); }

NOINLINE int use(char *bytes, int n)
{
    memset(bytes, n, n);
    return leaf(bytes[0]);
}

NOINLINE int with_alloca(int n)
{
    char *bytes = alloca(n);
    return use(bytes, n) + (n > 40 ? with_alloca(n - 30) : 0);
}

NOINLINE int with_arrays(int n)
{
    int sum = 0;
    for (int i = 1; i <= 2; i++) {
        char bytes[n * i];
        sum += use(bytes, n * i);
    }
    return sum;
}

NOINLINE int huge_frame(int n)
{
    char bytes[70000];
    return use(bytes, n) + 1;
}

NOINLINE int many_arguments(int a, int b, int c, int d, int e, int f, int g, int h, int i, int j)
{
    return leaf(a + b + c + d + e + f + g + h) + i + j;
}

/* At -O2 the frame is made only on the path that needs it. */
NOINLINE int shrink_wrapped(int n)
{
    if (n < 5)
        return n;
    return leaf(n) + leaf(n + 1);
}

NOINLINE int by_table(int n)
{
    switch (n) {
    case 0: return leaf(4) + 1;
    case 1: return leaf(9) * 3;
    case 2: return use(alloca(n), n) + 2;
    case 3: return leaf(n) - 7;
    case 4: return tail_last(2) + 5;
    case 5: return 77;
    case 6: return leaf(1) ^ 9;
    case 7: return leaf(2) | 64;
    case 8: return leaf(3) << 2;
    case 9: return leaf(5) / 3;
    case 10: return leaf(6) % 5;
    case 11: return leaf(7) & 12;
    default: return 0;
    }
}

static int (*choose(void))(int) { return tail_last; }
int chosen(int) __attribute__((ifunc("choose")));

static int compare(const void *a, const void *b) { return leaf(*(const int *)a) - leaf(*(const int *)b); }

int main(void)
{
    int numbers[] = {3, 1, 2};
    begin();
    sink += recurse(3);
    sink += tail_first(1);
    sink += tail_indirect(tail_last, 2);
    sink += with_alloca(70);
    sink += with_arrays(9);
    sink += huge_frame(8);
    sink += many_arguments(1, 2, 3, 4, 5, 6, 7, 8, 9, 10);
    sink += shrink_wrapped(1) + shrink_wrapped(9);
    sink += by_table(2) + by_table(4);
    sink += chosen(5);
    sink += without_tables(leaf, 2);
    qsort(numbers, 3, sizeof *numbers, compare);
    done();
    return 0;
}
