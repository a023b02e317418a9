/* Counts with a load-exclusive and a store-exclusive. A stop between those makes the store fail. */
int count;

__attribute__((noipa)) void edge(void) {}

int main(void) {
    for (int round = 0; round < 3; round++) {
        int value, failed;
#ifdef __aarch64__
        asm volatile("reserve: ldxr %w0, [%2]\n add %w0, %w0, 1\n stxr %w1, %w0, [%2]\n cbnz %w1, reserve"
#else
        asm volatile("reserve: ldrex %0, [%2]\n add %0, %0, #1\n strex %1, %0, [%2]\n cmp %1, #0\n bne reserve"
#endif
                     : "=&r"(value), "=&r"(failed) : "r"(&count) : "cc", "memory");
    }
    edge();
    return 0;
}
