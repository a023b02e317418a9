// Usage: notes WAY ROUNDS
// Passes values to note(), and writes each call down in the file notes.bin.
//   alone   One thread works on the heap, with system calls and a signal handler. It goes no further than round
//           100 while there is a file "hold".
//   clock   One thread reads the clock in each round, and has seeded a hash table from it.
//   timing  One thread counts how long its rounds take, in a histogram and in a slot for each second.
//   seconds One thread naps, and reads the time of day.
//   ticks   One thread makes a call, and reads the nanoseconds of a coarse clock.
//   apart   Three threads each work on data of their own.
//   locked  Three threads add to one digest under a mutex, in whatever order they come.
//   chained The same, but the digest depends on that order for ever after.
//   racing  Two threads on two CPUs add to one balance with no lock.

#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <time.h>
#include <unistd.h>

enum { SLOTS = 1024, MOST_THREADS = 3 };

struct entry {
    unsigned long shared, own;
};

struct notebook {
    pid_t thread;
    int number;
    struct entry *entries;
};

static long rounds, factor;
static struct notebook notebooks[MOST_THREADS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_int ready;
volatile unsigned long digest, balance, signals, milestone, seed;

// `shared` is the address of a word, whose value is written down.
__attribute__((noipa)) void note(long round, volatile unsigned long *shared, unsigned long own, struct notebook *book)
{
    book->entries[round] = (struct entry){*shared, own};
}

__attribute__((noipa)) void done(void) {}

// Takes a path that depends on the value.
__attribute__((noipa)) unsigned long stir(unsigned long value, int steps)
{
    for (steps += value % 16; steps; steps--)
        value = (value ^ value >> 29) * 0xbf58476d1ce4e5b9 + 1;
    return value;
}

static void count_signal(int signal)
{
    signals += signal;
}

static void *alone(void *book)
{
    unsigned long own = 1, *slots[SLOTS] = {0};

    signal(SIGUSR1, count_signal);
    for (long round = 0; round < rounds; round++) {
        unsigned long **slot = &slots[(own = stir(own, 40)) % SLOTS];
        digest += *slot ? **slot : signals;
        free(*slot);
        *(*slot = malloc(8 + own % 200)) = own;
        if (round % 256 == 0)
            getrandom(&own, sizeof own, 0);
        while (round == 100 && access("hold", F_OK) == 0)
            own = stir(own, 1000);
        if (round % 1000 == 0)
            raise(SIGUSR1);
        note(round, &digest, own, book);
        milestone = round; // The milestone is stored.
    }
    return NULL;
}

static void *read_clock(void *book)
{
    static unsigned long table[SLOTS];
    struct timespec start, now;
    unsigned long own = 1;

    clock_gettime(CLOCK_REALTIME, &start);
    seed = start.tv_nsec;
    for (long round = 0; round < rounds; round++) {
        clock_gettime(CLOCK_MONOTONIC, &now);
        own = stir(own, 100);
        digest += table[(own ^ seed) % SLOTS]++;
        note(round, &digest, own, book);
    }
    return NULL;
}

// The index is kept in memory, as that of a caller would be.
__attribute__((noipa)) void count_second(volatile int index)
{
    static volatile unsigned long slots[8];

    slots[index]++;
}

static void *time_rounds(void *book)
{
    static volatile unsigned long histogram[300];
    struct timespec start, end;
    unsigned long own = 1;

    // The rounds run on into the next second, so no stop says which second it is.
    start = (struct timespec){.tv_sec = time(NULL) + 1, .tv_nsec = 990000000};
    clock_nanosleep(CLOCK_REALTIME, TIMER_ABSTIME, &start, NULL);
    for (long round = 0; round < rounds; round++) {
        clock_gettime(CLOCK_REALTIME, &start);
        digest += own = stir(own, 100);
        clock_gettime(CLOCK_REALTIME, &end);
        long microseconds = (end.tv_nsec - start.tv_nsec) / 1000;
        if (microseconds >= 0 && microseconds < 300)
            histogram[microseconds]++;
        count_second((end.tv_sec * 1000000 + (unsigned)end.tv_nsec / 1000) / 1000000 % 8);
        note(round, &digest, own, book);
    }
    return NULL;
}

static void *read_ticks(void *book)
{
    struct timespec now;

    for (long round = 0; round < rounds; round++) {
        getppid();
        clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
        digest = now.tv_nsec;
        note(round, &digest, round, book);
    }
    return NULL;
}

static void *read_seconds(void *book)
{
    for (long round = 0; round < rounds; round++) {
        usleep(500);
        digest = time(NULL);
        note(round, &digest, round, book);
    }
    return NULL;
}

static void *apart(void *book)
{
    volatile unsigned long own = ((struct notebook *)book)->number;

    for (long round = 0; round < rounds; round++)
        note(round, &own, own = stir(own, 200), book);
    return NULL;
}

static void *locked(void *book)
{
    unsigned long own = ((struct notebook *)book)->number;

    for (long round = 0; round < rounds; round++) {
        own = stir(own, 200);
        pthread_mutex_lock(&lock);
        digest = digest * factor + own;
        note(round, &digest, own, book);
        pthread_mutex_unlock(&lock);
    }
    return NULL;
}

__attribute__((noipa)) void deposit(void)
{
    balance += 1; // The race is here.
}

static void *racing(void *book)
{
    unsigned long own = ((struct notebook *)book)->number;
    volatile unsigned long seen;

    sched_setaffinity(0, sizeof own, (cpu_set_t *)&(unsigned long){1 << own});
    for (ready++; ready < 2;)
        sched_yield();
    for (long round = 0; round < rounds; round++) {
        own = stir(own, 10);
        deposit();
        seen = balance;
        note(round, &seen, own, book);
    }
    return NULL;
}

static void *(*work)(void *);

static void *start(void *book)
{
    ((struct notebook *)book)->thread = gettid();
    return work(book);
}

int main(int count, char **arguments)
{
    pthread_t others[MOST_THREADS];

    if (count != 3)
        return 2;
    const char *way = arguments[1];
    work = !strcmp(way, "alone")     ? alone
           : !strcmp(way, "clock")   ? read_clock
           : !strcmp(way, "timing")  ? time_rounds
           : !strcmp(way, "ticks")   ? read_ticks
           : !strcmp(way, "apart")   ? apart
           : !strcmp(way, "seconds") ? read_seconds
           : !strcmp(way, "racing")  ? racing
                                     : locked;
    factor = !strcmp(way, "chained") ? 33 : 1;
    int threads = work == locked || work == apart ? 3 : work == racing ? 2 : 1;
    rounds = atol(arguments[2]);
    for (int n = 0; n < threads; n++)
        notebooks[n] = (struct notebook){.number = n, .entries = calloc(rounds, sizeof(struct entry))};
    for (int n = 1; n < threads; n++)
        pthread_create(&others[n], NULL, start, &notebooks[n]);
    start(&notebooks[0]);
    for (int n = 1; n < threads; n++)
        pthread_join(others[n], NULL);
    done();

    // Raw words take few instructions to write: the address of note, and each thread's ID and entries.
    FILE *file = fopen("notes.bin", "w");
    fwrite(&(unsigned long[]){(unsigned long)note, rounds}, 8, 2, file);
    for (int n = 0; n < threads; n++) {
        fwrite(&(unsigned long){notebooks[n].thread}, 8, 1, file);
        fwrite(notebooks[n].entries, sizeof(struct entry), rounds, file);
    }
    return fclose(file);
}
