/* Lazy binding, and libraries that are gone by the end. Usage: linking LIBRARY... */
#include <dlfcn.h>
#include <stdlib.h>

#include "marks.h"

NOINLINE int callback(int n) { return n + atoi("7"); }

NOINLINE int visit(const char *path)
{
    void *library = dlopen(path, RTLD_LAZY);
    int (*entry)(int (*)(int), int) = dlsym(library, "plugin_entry");
    int result = entry(callback, 1);
    dlclose(library);
    return result;
}

int main(int argc, char **argv)
{
    begin();
    for (int i = 1; i < argc; i++)
        sink += visit(argv[i]);
    done();
    return 0;
}
