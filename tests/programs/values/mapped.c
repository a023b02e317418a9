// Has some shared memory, and all of the file `data` mapped in private. With an argument it writes a page of that.

#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

char *shared, *file;

int main(int argc, char **argv)
{
    int descriptor = open("data", O_RDONLY);
    shared = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    file = mmap(NULL, lseek(descriptor, 0, SEEK_END), PROT_READ | (argc > 1 ? PROT_WRITE : 0), MAP_PRIVATE, descriptor, 0);
    strcpy(shared, "shared");
    if (argc > 1)
        strcpy(file + 4096, "written");
    return 0;
}
