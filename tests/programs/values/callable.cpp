// Functions for GDB to call in the past. It ends in `abort`.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <unistd.h>
#include <vector>

template class std::vector<int>;

struct Span {
    long first, last, count;
};

std::vector<int> vals;
int calls;

Span span() { return {vals.front(), vals.back(), (long)vals.size()}; }
double mean(double weight) { return weight * (vals.front() + vals.back()) / 2; }
size_t length(const char *text) { return std::string(text).append(100, '.').size(); }
int count_call() { return ++calls; }
int remove_file() { return unlink("/no/such/file"); }
int crash() { return *(volatile int *)8; }

void spin() {
    for (volatile int i = 0;; i = i + 1) {}
}

// Its system calls make it take many seconds to reach the limit on instructions.
void spin_slowly() {
    for (;;)
        calls += write(1, "", 0);
}

long timer() {
    long ticks;
    asm volatile("mrs %0, cntvct_el0" : "=r"(ticks));
    return ticks & 1 ? count_call() : 0;
}

void dump() {
    for (int value : vals)
        printf("<%d>", value);
    fprintf(stderr, "\033[2Jend\n");
}

void checkpoint() {}

int main() {
    for (int i = 1; i <= 5; i++) {
        vals.push_back(i * i);
        checkpoint();
    }
    abort();
}
