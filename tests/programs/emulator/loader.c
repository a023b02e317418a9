/* Loads, calls and unloads each library that it is given. Fails unless they all land at the same address. */
#define _GNU_SOURCE
#include <dlfcn.h>

void all_unloaded(void) {}

int main(int argc, char **argv) {
    void *first = 0;
    for (int i = 1; i < argc; i++) {
        void *library = dlopen(argv[i], RTLD_LAZY);
        if (!library)
            return 1;
        Dl_info info;
        int (*entry)(int) = dlsym(library, "entry");
        dladdr(entry, &info);
        if (first && first != info.dli_fbase)
            return 2;
        first = info.dli_fbase;
        entry(i);
        dlclose(library);
    }
    all_unloaded();
    return 0;
}
