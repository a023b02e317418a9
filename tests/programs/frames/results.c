/* Returns results of every kind: from a number that no trace can show, and then from a constant. */

#include <complex.h>
#include <stdlib.h>

struct pair {
    long first, second;
};
struct quad {
    float parts[3];
    float last;
};
struct big {
    long first, second, third;
};

long number;

int integer(void) { return number; }
double real(void) { return number; }
double complex imaginary(void) { return __builtin_complex(1.0, (double)number); }
struct pair in_x1(void) { return (struct pair){1, number}; }
struct quad in_v3(void) { return (struct quad){{1, 2, 3}, number}; }
struct big through_x8(void) { return (struct big){1, 2, number}; }
void nothing(void) { integer(); }
int recurse(int depth) { return depth ? recurse(depth - 1) + 1 : number; }

void call_all(void)
{
    integer();
    real(); /* after integer */
    imaginary();
    in_x1();
    in_v3();
    through_x8();
    nothing();
    recurse(3);
    recurse(0);
} /* end of call_all */

void done(void) {}

int main(void)
{
    /* A counter is read with no system call, so nothing records it. */
#ifdef __aarch64__
    __asm__ volatile("mrs %0, cntvct_el0" : "=r"(number));
#endif
    call_all();
    number = 7;
    call_all();
    done();
    abort();
}
