/* The backtrace tests look at what runs between begin() and done(). */
#define NOINLINE __attribute__((noipa))

static volatile int sink;

NOINLINE void begin(void) { sink = 0; }
NOINLINE void done(void) { sink = 1; }
