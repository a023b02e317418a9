/* Linked into a program, prints the load bias and the name of each of its modules. */
#define _GNU_SOURCE
#include <link.h>
#include <stdio.h>

static int print(struct dl_phdr_info *module, size_t size, void *unused)
{
    dprintf(1, "%x %s\n", module->dlpi_addr, module->dlpi_name);
    return 0;
}

__attribute__((constructor)) static void print_modules(void) { dl_iterate_phdr(print, NULL); }
