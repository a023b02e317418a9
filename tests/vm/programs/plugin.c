// A library for features.c to load. Its thread-local storage is allocated on first use.

__thread int remembered = 1;
// Too large for the space that the dynamic linker keeps spare beside the thread pointer.
__thread char ballast[8192];

void remember(int value)
{
    remembered = value + ballast[0];
}
