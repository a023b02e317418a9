// Exceptions through destructors, recursion and a rethrow.
extern "C" {
#include "marks.h"
}

namespace shop {

struct Guard {
    NOINLINE ~Guard() { sink = sink + 1; }
};

template <typename T> NOINLINE void fail(T what) { throw what; }

// Only one of the activations catches, so the landing pad alone says which.
NOINLINE int nest(int depth)
{
    if (depth == 0)
        fail(7);
    if (depth != 2)
        return nest(depth - 1) + sink;
    try {
        return nest(depth - 1);
    } catch (int code) {
        return code;
    }
}

NOINLINE void relay()
{
    Guard guard;
    try {
        fail('x');
    } catch (char) {
        throw;
    }
}

NOINLINE int outer()
{
    try {
        relay();
    } catch (...) {
        return 1;
    }
    return 0;
}

} // namespace shop

int main()
{
    // The first throw sorts the unwind tables, which takes long and shows nothing new.
    sink = shop::nest(2);
    begin();
    sink = shop::nest(3);
    sink = shop::outer();
    done();
    return 0;
}
