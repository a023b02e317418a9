// As conditions.c, with variables that are references.
#define KEPT extern "C" __attribute__((noipa))

struct Pair {
    int first;
    long second;
};

volatile int turn, sink;

KEPT void edge() { sink = 0; }

KEPT void visit(const int &number, Pair &pair, long count) { sink = number + pair.first + count; }

int main() {
    for (int pass = 0; pass < 1000; pass++) {
        edge();
        for (int i = -6; i < 6; i++) {
            Pair pair{i, -i};
            turn = i;
            visit(i, pair, 100000 + i);
        }
    }
}
