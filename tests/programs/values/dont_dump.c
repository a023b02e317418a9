// Reads the file `secret` into two pages, and only then marks them MADV_DONTDUMP. One moves before and after that, and
// is unmapped. The secret is never in a register. With an argument it aborts.

#define _GNU_SOURCE
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { PAGE = 4096 };

char *kept;
char plain[17];

static void before_marking(void)
{
}

static void after_marking(void)
{
}

static char *new_page(void)
{
    return mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

static void load(char *buffer, const char *name)
{
    if (read(open(name, O_RDONLY), buffer, 16) != 16)
        exit(1);
}

static void move(char *from, char *to)
{
    if (mremap(from, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, to) != to)
        exit(2);
}

int main(int argc, char **argv)
{
    char *first = new_page(), *second = new_page(), *third = new_page();
    kept = new_page();
    load(plain, "plain");
    load(kept, "secret");
    load(first, "secret");
    before_marking();
    move(first, second);
    if (madvise(kept, PAGE, MADV_DONTDUMP) != 0 || madvise(second, PAGE, MADV_DONTDUMP) != 0)
        return 3;
    move(second, third);
    after_marking();
    munmap(third, PAGE);
    if (argc > 1)
        abort();
    return 5;
}
