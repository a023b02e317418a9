/* Crashes after it has caught an exception or come back by longjmp. Recording is to start in fail(). */
#include <csetjmp>

#include "marks.h"

struct Guard {
    ~Guard() { sink++; }
};

static std::jmp_buf escape;
static bool throws;
static int *volatile null;

NOINLINE void fail()
{
    if (throws)
        throw 1;
    std::longjmp(escape, 1);
}

NOINLINE void work()
{
    Guard guard;
    fail();
}

NOINLINE void attempt()
{
    try {
        if (!setjmp(escape))
            work();
    } catch (int) {
    }
}

NOINLINE void later() { *null = 1; }

NOINLINE void serve()
{
    attempt();
    later();
    sink++;
}

int main(int argc, char **)
{
    throws = argc > 1;
    serve();
}
