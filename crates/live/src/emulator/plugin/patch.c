/* Changes to QEMU's own executable, as it is loaded, for what the plugin interface does not offer. */
#include <dlfcn.h>
#include <link.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "plugin.h"

#if __SIZEOF_POINTER__ == 8
#define SYMBOL_INDEX ELF64_R_SYM
#else
#define SYMBOL_INDEX ELF32_R_SYM
#endif

static int copy_first(struct dl_phdr_info *object, size_t size, void *copy) {
    memcpy(copy, object, size < sizeof *object ? size : sizeof *object);
    return true;
}

static struct dl_phdr_info executable(void) {
    struct dl_phdr_info first;
    dl_iterate_phdr(copy_first, &first);
    return first;
}

/* Returns the value of an entry in the executable's dynamic section, or zero. */
static uintptr_t dynamic_value(long tag) {
    struct dl_phdr_info qemu = executable();
    for (const ElfW(Phdr) *header = qemu.dlpi_phdr; header < qemu.dlpi_phdr + qemu.dlpi_phnum; header++)
        if (header->p_type == PT_DYNAMIC)
            for (const ElfW(Dyn) *entry = (void *)(qemu.dlpi_addr + header->p_vaddr); entry->d_tag; entry++)
                if (entry->d_tag == tag)
                    return entry->d_un.d_val;
    return 0;
}

/* Returns what an entry in the dynamic section points to. Only some loaders relocate the entries. */
static const void *dynamic_pointer(long tag) {
    uintptr_t base = executable().dlpi_addr, address = dynamic_value(tag);
    return (void *)(address < base ? base + address : address);
}

bool patch_word(const void *word, const void *value, size_t size) {
    struct dl_phdr_info qemu = executable();
    void *page = (void *)((uintptr_t)word & -(uintptr_t)getpagesize());
    for (const ElfW(Phdr) *header = qemu.dlpi_phdr; header < qemu.dlpi_phdr + qemu.dlpi_phnum; header++) {
        if (header->p_type != PT_LOAD || (uintptr_t)word - qemu.dlpi_addr - header->p_vaddr >= header->p_memsz)
            continue;
        int protection =
            PROT_READ | (header->p_flags & PF_W ? PROT_WRITE : 0) | (header->p_flags & PF_X ? PROT_EXEC : 0);
        if (mprotect(page, 1, protection | PROT_WRITE) != 0)
            return false;
        memcpy((void *)word, value, size);
        return mprotect(page, 1, protection) == 0;
    }
    return false;
}

const void *find_constant(const void *bytes, size_t size) {
    struct dl_phdr_info qemu = executable();
    const void *found = NULL;
    /* The search goes backward: the data comes after the code, so the code need not be read. */
    for (const ElfW(Phdr) *header = qemu.dlpi_phdr + qemu.dlpi_phnum; !found && header-- > qemu.dlpi_phdr;)
        if (header->p_type == PT_LOAD && header->p_flags & PF_R)
            found = memmem((void *)(qemu.dlpi_addr + header->p_vaddr), header->p_filesz, bytes, size);
    return found;
}

void *thread_variables(size_t *size) {
    struct dl_phdr_info qemu = executable();
    *size = 0;
    for (const ElfW(Phdr) *header = qemu.dlpi_phdr; header < qemu.dlpi_phdr + qemu.dlpi_phnum; header++)
        if (header->p_type == PT_TLS && qemu.dlpi_tls_data)
            *size = header->p_memsz;
    return qemu.dlpi_tls_data;
}

/* Rebinds `name` in one table of relocations. A Rela begins as a Rel does. */
static bool rebind_in(long table_tag, long size_tag, size_t entry_size, const char *name, void *function) {
    const ElfW(Sym) *symbols = dynamic_pointer(DT_SYMTAB);
    const char *names = dynamic_pointer(DT_STRTAB), *table = dynamic_pointer(table_tag);
    bool found = false;
    for (size_t offset = 0, size = dynamic_value(size_tag); offset < size; offset += entry_size) {
        const ElfW(Rel) *relocation = (const void *)(table + offset);
        size_t symbol = SYMBOL_INDEX(relocation->r_info);
        if (symbol && strcmp(names + symbols[symbol].st_name, name) == 0)
            found |= patch_word((void *)(executable().dlpi_addr + relocation->r_offset), &function, sizeof function);
    }
    return found;
}

bool rebind(const char *name, void *function) {
    size_t plt_entry_size = dynamic_value(DT_PLTREL) == DT_RELA ? sizeof(ElfW(Rela)) : sizeof(ElfW(Rel));
    /* A build with -fno-plt has its calls among the other relocations. */
    return rebind_in(DT_JMPREL, DT_PLTRELSZ, plt_entry_size, name, function) ||
           rebind_in(DT_RELA, DT_RELASZ, sizeof(ElfW(Rela)), name, function) ||
           rebind_in(DT_REL, DT_RELSZ, sizeof(ElfW(Rel)), name, function);
}

void unbind(const char *name) {
    rebind(name, dlsym(RTLD_NEXT, name));
}
