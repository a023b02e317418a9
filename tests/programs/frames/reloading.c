/* Loads each library that it is given, calls it and unloads it. */
#include <dlfcn.h>

static int callback(int n) { return n; }

int main(int argc, char **argv)
{
    for (int i = 1; i < argc; i++) {
        void *library = dlopen(argv[i], RTLD_NOW);
        int (*entry)(int (*)(int), int) = dlsym(library, "plugin_entry") ?: dlsym(library, "other_entry");
        entry(callback, i);
        dlclose(library);
    }
}
