// SPDX-License-Identifier: GPL-2.0-or-later
// The control page, which the guest's `habits` and `feed` use. Each writes a file that QEMU has in its working
// directory, and then reads a register. A register that does something reads as 0 if it has succeeded.

#include <stdio.h>
#include <sys/stat.h>

#include "device.h"
#include "habits.h"

enum { LOAD_HABITS = 0x0, LOAD_FEED = 0x4, LOSSES = 0x8 };

static const char *const NAMES[HABIT_COUNT] = {
    [A53_OPENING] = "a53-opening",
    [A53_ZERO_OPENING] = "a53-zero-opening",
    [TRACE_ON_IN_SYNC] = "trace-on-in-sync",
    [OVERFLOW] = "overflow",
    [DENSE_TIMESTAMPS] = "dense-timestamps",
    [COARSE_TIMESTAMPS] = "coarse-timestamps",
    [SKEWED_TIMESTAMPS] = "skewed-timestamps",
    [SHORT_EXCEPTION] = "short-exception",
    [LEAVING_ADDRESS] = "leaving-address",
    [EARLY_EXCEPTION] = "early-exception",
    [SILENT] = "silent",
    [WRONG_ATOMS] = "wrong-atoms",
    [PTM] = "ptm",
    [CLAIMED_SINK] = "claimed-sink",
    [SKIPPED_COPY] = "skipped-copy",
    [STALE_COPY] = "stale-copy",
};
enum { DEFAULT_OVERFLOW_INTERVAL = 10000 };

atomic_uint habits[HABIT_COUNT];
static atomic_uint losses;
static struct feed *_Atomic waiting_feed;

void count_loss(void)
{
    losses++;
}

bool fault_is_due(enum habit fault)
{
    if (!habit(fault) || --habits[fault])
        return false;
    count_loss();
    return true;
}

struct feed *take_feed(void)
{
    return atomic_exchange(&waiting_feed, NULL);
}

// Puts the value of a word of the form NAME or NAME=NUMBER among the values, and says whether it is such a word.
static bool parse_habit(const char *word, unsigned values[HABIT_COUNT])
{
    size_t length = strcspn(word, "=");
    char extra;

    for (int which = 0; which < HABIT_COUNT; which++) {
        if (strlen(NAMES[which]) == length && strncmp(NAMES[which], word, length) == 0) {
            values[which] = which == OVERFLOW ? DEFAULT_OVERFLOW_INTERVAL : 1;
            return !word[length] || sscanf(word + length, "=%u%c", &values[which], &extra) == 1;
        }
    }
    return false;
}

static bool load_habits(void)
{
    unsigned values[HABIT_COUNT] = {0};
    FILE *file = fopen("habits", "re");
    bool is_valid = true;
    char word[64];

    if (!file)
        return false;
    while (is_valid && fscanf(file, "%63s", word) == 1)
        is_valid = parse_habit(word, values);
    fclose(file);
    if (!is_valid)
        return false;
    for (int which = 0; which < HABIT_COUNT; which++)
        habits[which] = values[which];
    losses = 0;
    return true;
}

static bool load_feed(void)
{
    FILE *file = fopen("feed", "re");
    struct stat status = {0};

    if (!file)
        return false;
    fstat(fileno(file), &status);
    struct feed *feed = allocate(sizeof *feed + status.st_size);
    feed->size = fread(feed->frames, 1, status.st_size, file) & -sizeof(uint32_t);
    fclose(file);
    free(atomic_exchange(&waiting_feed, feed));
    return true;
}

static uint32_t read_register(UNUSED struct device *control, unsigned offset)
{
    switch (offset) {
    case LOAD_HABITS: return !load_habits();
    case LOAD_FEED: return !load_feed();
    case LOSSES: return losses;
    default: return 0;
    }
}

void control_create(const struct place *place)
{
    static const struct model model = {.read = read_register};

    device_create(sizeof(struct device), &model, place);
}
