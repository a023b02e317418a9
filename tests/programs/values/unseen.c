/* Variables whose first values a test falsifies, as if something had changed them unseen. */
volatile long copied = 5, tested = 5, never_used[1024] = {[512] = 5};
volatile long copy, other;

__attribute__((noinline)) void finish(int is_right) {}

int main(void) {
    other = 7;
    copy = copied + 1;
    if (tested == 5)
        tested = 0;
    finish(1);
}
