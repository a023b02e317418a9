/* Stores that bring variables back to values that they have had. */

volatile int value;
struct {
    long same, changed;
} __attribute__((aligned(16))) both;

void middle(void) {}
void done(void) {}

int main(void)
{
    value = 1; /* first */
    value = 2;
    value = 1; /* second */
    value = 3;
    middle();
    value = 1; /* third */
    __asm__ volatile("stp xzr, %1, [%0]" : : "r"(&both), "r"(5L) : "memory");
    done();
    return 0;
}
