/* Compresses a file that it reads, and expands it again. */
#include <fcntl.h>
#include <string.h>
#include <unistd.h>
#include <zlib.h>

#include "finish.h"

int main(int argc, char **argv) {
    static unsigned char text[1200], packed[2000], again[1200];
    uLongf packed_size = sizeof packed, size = sizeof again;
    long length = read(open(argv[1], O_RDONLY), text, sizeof text);
    compress2(packed, &packed_size, text, length, 6);
    uncompress(again, &size, packed, packed_size);
    finish(length > 0 && memcmp(text, again, length) == 0);
}
