/* Maps a library out of an APK as Android's linker does, and calls it. The arguments are the APK, the library's offset
   in that, and the function's offset in the library. */
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>

int main(int argc, char **argv) {
    char *code = mmap(0, 0x2000, PROT_READ | PROT_EXEC, MAP_PRIVATE, open(argv[1], O_RDONLY), atol(argv[2]));
    ((void (*)(void))(code + atol(argv[3])))();
    abort();
}
