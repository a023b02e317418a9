/* Changes a word of memory in the way that its first argument names, mostly with no plain store in the trace.
   Each look() writes the word's address and true value to the file `truth`. It ends in a crash. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/futex.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/rseq.h>
#include <sys/sendfile.h>
#include <sys/shm.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define PAGE 4096
#define READ_WRITE (PROT_READ | PROT_WRITE)
#define ANONYMOUS (MAP_PRIVATE | MAP_ANONYMOUS)
#define OLD 0x1111111111111111
#define NEW 0x2222222222222222
#define TRUTH 100
#define APART __attribute__((noipa))

typedef volatile uint64_t word;

static word relocated[PAGE / 8] __attribute__((aligned(PAGE), section(".data.rel.ro"))) = {OLD};
static word variable[PAGE / 8] __attribute__((aligned(PAGE))) = {OLD};
static char other_stack[1 << 16] __attribute__((aligned(16)));
static const uint64_t new_value = NEW, old_value = OLD;
static const char *program;
static int channel[2];
extern const char __executable_start[];

__asm__(".pushsection .text.own, \"ax\"\n.balign 4096\n"
        "patchable: mov w0, 1\nret\n.balign 4096\n.popsection");
int patchable(void);
/* GCC would make a volatile constant writable. */
__asm__(".pushsection .rodata.own, \"a\"\n.balign 4096\nconstant: .quad 0x1111111111111111\n.balign 4096\n.popsection");
extern const word constant[] __attribute__((visibility("hidden")));

#ifdef CODE_AMONG_DATA
__asm__(".pushsection .mixed, \"awx\"\nret\n.popsection");
#endif

/* The tests stop here, and check both arguments and the memory. */
APART void here(const word *address, uint64_t value) {}

/* Makes a system call with no store of its own, which would end what is known of memory. */
static inline __attribute__((always_inline)) void tell(const volatile void *bytes) {
    register long x0 __asm__("x0") = TRUTH, x1 __asm__("x1") = (long)bytes, x2 __asm__("x2") = 8;
    __asm__ volatile("mov x8, 64\nsvc 0" : "+r"(x0) : "r"(x1), "r"(x2) : "x8", "memory");
}

static inline __attribute__((always_inline)) void look(const word *address) {
    static const word *volatile place;
    place = address;
    tell(&place);
    tell(address);
    here(address, *address);
}

/* Runs for longer than a window of value recovery, and stores nothing. */
static void spin(void) {
    for (int i = 0; i < 40000; i++)
        __asm__ volatile("");
}

static void *long_ago(void *mapping) {
    spin();
    return mapping;
}

/* Waits for a while with no store, and lets other threads run. */
static inline __attribute__((always_inline)) void nap(void) {
    static const struct timespec time = {0, 50000000};
    register long x0 __asm__("x0") = (long)&time, x1 __asm__("x1") = 0;
    __asm__ volatile("mov x8, 101\nsvc 0" : "+r"(x0) : "r"(x1) : "x8", "memory");
}

/* Returns its argument by way of the kernel, so that a recording cannot know the result. */
APART static void *hidden(const volatile void *pointer) {
    static void *volatile result;
    write(channel[1], &pointer, 8);
    read(channel[0], (void *)&result, 8);
    void *copy = result;
    result = NULL;
    return copy;
}

static void protect(const volatile void *page, int protection) {
    if (mprotect((void *)page, PAGE, protection))
        _exit(3);
}

static void *map(const volatile void *address, int protection, int flags, int file, long offset) {
    void *result = mmap((void *)address, PAGE, protection, flags, file, offset);
    if (result == MAP_FAILED)
        _exit(3);
    return result;
}

static int file_with(const char *name, uint64_t value) {
    int file = open(name, O_RDWR | O_CREAT | O_TRUNC, 0600);
    pwrite(file, &value, 8, 0);
    return file;
}

static void in_thread(void *(*function)(void *)) {
    pthread_t thread;
    pthread_create(&thread, NULL, function, NULL);
    pthread_join(thread, NULL);
}

#define IN_CHILD(statement) (fork() ? (void)wait(NULL) : ((statement), _exit(0)))
/* Looks at a word before and after a change. */
#define AROUND(address, change) ({ word *at = (word *)(address); look(at); change; look(at); at; })

/* Read-only data and code. */

static void set_constant(uint64_t value) {
    protect(constant, READ_WRITE);
    *(word *)constant = value;
    protect(constant, PROT_READ);
}

static void *set_constant_anew(void *unused) {
    set_constant(NEW);
    return NULL;
}

static void rodata(void) { AROUND(constant, set_constant(NEW)); }
static void rodata_long_ago(void) { AROUND(constant, (set_constant(NEW), spin())); }
static void rodata_restored(void) { rodata_long_ago(), spin(), set_constant(OLD); }
static void rodata_left_writable(void) { AROUND(constant, (protect(at, READ_WRITE), *at = NEW)); }
static void rodata_by_syscall(void) { AROUND(constant, (syscall(SYS_mprotect, at, PAGE, READ_WRITE), *at = NEW)); }
static void rodata_by_stray_store(void) { AROUND(constant, (protect(hidden(at), READ_WRITE), *(word *)hidden(at) = NEW)); }
static void rodata_by_thread(void) { AROUND(constant, in_thread(set_constant_anew)); }
static void rodata_mapped_over(void) { AROUND(constant, map(at, PROT_READ, ANONYMOUS | MAP_FIXED, -1, 0)); }
static void rodata_discarded(void) { rodata(), AROUND(constant, madvise((void *)at, PAGE, MADV_DONTNEED)); }
static void relro(void) { AROUND(relocated, (protect(at, READ_WRITE), *(word *)hidden(at) = NEW, protect(at, PROT_READ))); }

static void rodata_by_read(void) {
    write(channel[1], &new_value, 8);
    AROUND(constant, (protect(at, READ_WRITE), read(channel[0], (void *)at, 8), protect(at, PROT_READ)));
}

static void rodata_mapped_anew(void) {
    int file = open(program, O_RDONLY);
    AROUND(constant, (map(at, READ_WRITE, MAP_PRIVATE | MAP_FIXED, file, (char *)at - __executable_start), *at = NEW));
}

static void patched_code(void) {
    patchable();
    AROUND(patchable, (protect(at, READ_WRITE | PROT_EXEC), *at = NEW, protect(at, PROT_READ | PROT_EXEC)));
}

static void generated_code(void) {
    word *code = map(NULL, READ_WRITE | PROT_EXEC, ANONYMOUS, -1, 0);
    *code = *(word *)patchable;
    __builtin___clear_cache((char *)code, (char *)code + 8);
    ((int (*)(void))code)();
    AROUND(code, *at = NEW);
}

static void rewritten_library(void) {
    int file = open("library", O_RDWR);
    char *library = mmap(NULL, 1 << 20, PROT_READ | PROT_EXEC, MAP_PRIVATE, file, 0);
    AROUND(library + ((char *)constant - __executable_start), pwrite(file, &new_value, 8, (char *)at - library));
}

static void memory_file(void) { AROUND(variable, pwrite(open("/proc/self/mem", O_RDWR), &new_value, 8, (long)at)); }

static void memory_file_on_rodata(void) {
    int file = open("/proc/self/mem", O_WRONLY);
    AROUND(constant, (lseek(file, (long)at, SEEK_SET), write(file, &new_value, 8)));
}

/* Private mappings of files. */

#define PRIVATE(file) map(NULL, PROT_READ, MAP_PRIVATE, file, 0)
#define WITH_FILE(name, statement) static void name(void) { int file = file_with("data", OLD); statement; }

WITH_FILE(file_pwrite, AROUND(PRIVATE(file), pwrite(file, &new_value, 8, 0)))
WITH_FILE(file_write, AROUND(PRIVATE(file), write(file, &new_value, 8)))
WITH_FILE(file_truncate, AROUND(PRIVATE(file), ftruncate(file, 1)))
WITH_FILE(file_sendfile, int from = file_with("more", NEW); AROUND(PRIVATE(file), sendfile(file, from, NULL, 8)))
WITH_FILE(file_by_child, AROUND(PRIVATE(file), IN_CHILD(pwrite(file, &new_value, 8, 0))))
WITH_FILE(file_by_alias, word *alias = map(NULL, READ_WRITE, MAP_SHARED, file, 0); AROUND(PRIVATE(file), *alias = NEW))
WITH_FILE(file_writable, AROUND(map(NULL, READ_WRITE, MAP_PRIVATE, file, 0), pwrite(file, &new_value, 8, 0)))
WITH_FILE(file_unmapped, munmap((void *)AROUND(long_ago(PRIVATE(file)), pwrite(file, &new_value, 8, 0)), PAGE))

static void *moved(void *page) {
    return mremap(page, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, map(NULL, PROT_NONE, ANONYMOUS, -1, 0));
}

WITH_FILE(file_moved, AROUND(moved(PRIVATE(file)), pwrite(file, &new_value, 8, 0)))

static void old_file(void) {
    int file = open("old", O_RDWR);
    AROUND(PRIVATE(file), pwrite(file, &new_value, 8, 0));
}

static void memfd(void) {
    int file = memfd_create("data", 0);
    pwrite(file, &old_value, 8, 0);
    AROUND(PRIVATE(file), pwrite(file, &new_value, 8, 0));
}

/* Shared memory. */

#define SHARED(file) map(NULL, READ_WRITE, MAP_SHARED | (file < 0 ? MAP_ANONYMOUS : 0), file, 0)

WITH_FILE(shared_file, AROUND(SHARED(file), pwrite(file, &new_value, 8, 0)))
WITH_FILE(shared_alias, word *alias = SHARED(file); AROUND(SHARED(file), *alias = NEW))
WITH_FILE(shared_moved, AROUND(moved(SHARED(file)), pwrite(file, &new_value, 8, 0)))
WITH_FILE(shared_unmapped, word *last = AROUND(long_ago(SHARED(file)), pwrite(file, &new_value, 8, 0)); spin(); munmap((void *)last, PAGE))
static void shared_with_child(void) { AROUND(SHARED(-1), IN_CHILD(*at = NEW)); }

static void shared_then_private(void) {
    int file = file_with("data", OLD);
    word *last = AROUND(long_ago(SHARED(file)), pwrite(file, &new_value, 8, 0));
    spin();
    map(last, READ_WRITE, ANONYMOUS | MAP_FIXED, -1, 0);
}

static void system_v(void) {
    int id = shmget(IPC_PRIVATE, PAGE, 0600);
    word *first = shmat(id, NULL, 0), *second = shmat(id, NULL, 0);
    shmctl(id, IPC_RMID, NULL);
    AROUND(first, *second = NEW);
}

/* The kernel, while other threads run. */

static int exit_when_told(void *unused) {
    char byte;
    read(channel[0], &byte, 1);
    __asm__ volatile("mov x8, 93\nsvc 0");
    return 0;
}

static void *name_word_and_exit(void *unused) {
    syscall(SYS_set_tid_address, variable);
    exit_when_told(NULL);
    return NULL;
}

static void *read_and_stay(void *unused) {
    read(channel[0], (void *)variable, 8);
    pause();
    return NULL;
}

static void *read_vector_and_stay(void *unused) {
    readv(channel[0], &(struct iovec){(void *)variable, 8}, 1);
    pause();
    return NULL;
}

/* Lets the other thread go on, and waits for the change. Only the kernel reads the word, so no branch gives it away. */
static void cause_change(void) {
    static uint64_t copy;
    int file = file_with("data", OLD);
    nap();
    spin();
    look(variable);
    write(channel[1], &new_value, 8);
    do {
        pwrite(file, (void *)variable, 8, 0);
        pread(file, &copy, 8, 0);
    } while (copy == OLD);
    look(variable);
}

static void meanwhile(void *(*function)(void *)) {
    pthread_t thread;
    pthread_create(&thread, NULL, function, NULL);
    cause_change();
}

static void read_in_thread(void) { meanwhile(read_and_stay); }
static void readv_in_thread(void) { meanwhile(read_vector_and_stay); }
static void cleared_by_set_tid_address(void) { meanwhile(name_word_and_exit); }

static void cleared_by_clone(void) {
    int flags = CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD | CLONE_SYSVSEM | CLONE_CHILD_CLEARTID;
    clone(exit_when_told, other_stack + sizeof other_stack, flags, NULL, NULL, NULL, variable);
    cause_change();
}

/* QEMU has no rseq, so this writes the number of the CPU as unseen as Linux would. */
static void rseq_area(void) {
    int file = open("/proc/self/mem", O_WRONLY);
    AROUND((char *)__builtin_thread_pointer() + __rseq_offset, pwrite(file, &new_value, 8, (long)at));
}

/* System calls. */

static void by_read(void) { AROUND(variable, (write(channel[1], &new_value, 8), read(channel[0], (void *)at, 8))); }
static void by_ioctl(void) { AROUND(variable, ioctl(channel[0], FIONREAD, at)); }
static void by_getsockopt(void) { AROUND(variable, getsockopt(channel[0], SOL_SOCKET, SO_TYPE, (void *)at, &(socklen_t){4})); }
static void by_wait(void) { AROUND(variable, fork() ? (void)wait((int *)at) : _exit(7)); }
static void by_clock(void) { AROUND(variable, syscall(SYS_clock_gettime, CLOCK_REALTIME, at)); }
static void by_poll(void) { *variable = (uint64_t)POLLOUT << 32 | channel[1], AROUND(variable, poll((void *)at, 1, 0)); }
static void by_futex(void) { AROUND(variable, syscall(SYS_futex, at + 1, FUTEX_WAKE_OP, 1, 1, at, FUTEX_OP(FUTEX_OP_SET, 5, 0, 0))); }
static void by_discard(void) { AROUND(variable, (*at = NEW, look(at), madvise((void *)at, PAGE, MADV_DONTNEED))); }
static void by_mapping_over(void) { AROUND(variable, map(at, READ_WRITE, ANONYMOUS | MAP_FIXED, -1, 0)); }

static void by_moving_over(void) {
    AROUND(variable, mremap(map(NULL, READ_WRITE, ANONYMOUS, -1, 0), PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, at));
}

static void by_recvmsg(void) {
    struct msghdr message = {.msg_iov = &(struct iovec){(void *)variable, 8}, .msg_iovlen = 1};
    AROUND(variable, (write(channel[1], &new_value, 8), recvmsg(channel[0], &message, 0)));
}

static void by_brk(void) {
    word *top = (word *)((char *)sbrk(3 * PAGE) + 2 * PAGE);
    *top = OLD;
    AROUND(top, (sbrk(-3 * PAGE), sbrk(3 * PAGE)));
}

/* Signals, stacks and stray stores. */

static void do_nothing(int signal) {}
static void store_anew(int signal) { *variable = NEW; }

static void by_handler(void) { signal(SIGUSR1, store_anew), AROUND(variable, raise(SIGUSR1)); }

static void by_signal_frame(void) {
    sigaltstack(&(stack_t){other_stack, 0, sizeof other_stack}, NULL);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = do_nothing, .sa_flags = SA_ONSTACK}, NULL);
    AROUND(other_stack + sizeof other_stack - 8, raise(SIGUSR1));
}

static void *store_in_thread(void *unused) {
    *(word *)hidden(variable) = NEW;
    return NULL;
}

static void by_thread(void) { AROUND(variable, in_thread(store_in_thread)); }
static void by_plain_store(void) { AROUND(variable, *at = NEW); }
static void by_stray_store(void) { AROUND(variable, *(word *)hidden(at) = NEW); }
static void by_tagged_pointer(void) { AROUND(variable, *(word *)((uint64_t)at | 0x5aull << 56) = NEW); }
static void by_zeroing_a_line(void) { AROUND(variable, __asm__ volatile("dc zva, %0" : : "r"(at) : "memory")); }

APART static void store_astray(word *address) { *(word *)hidden(address) = NEW; }

/* Each of these saves a register, lets `change` have the slot, and restores the register from it. */
#define WITH_SLOT(name, slot) \
    __asm__(#name ":\n.cfi_startproc\nstp x29, x30, [sp, -32]!\n.cfi_def_cfa_offset 32\n.cfi_offset 29, -32\n" \
            ".cfi_offset 30, -24\nstr x19, [sp, 16]\n.cfi_offset 19, -16\nmov x1, x0\nadd x0, sp, " #slot "\nblr x1\n" \
            "ldr x19, [sp, 16]\nldp x29, x30, [sp], 32\n.cfi_restore 19\n.cfi_restore 29\n.cfi_restore 30\n" \
            ".cfi_def_cfa_offset 0\nret\n.cfi_endproc\n"); \
    void name(void (*change)(word *))

WITH_SLOT(with_x29_slot, 0);
WITH_SLOT(with_x30_slot, 8);
WITH_SLOT(with_x19_slot, 16);

static void change_for_a_while(word *slot) {
    uint64_t old = *slot;
    AROUND(slot, store_astray(at));
    *(word *)hidden(slot) = old;
}

static void saved_x19(void) { with_x19_slot(change_for_a_while); }
static void saved_x29(void) { with_x29_slot(change_for_a_while); }
static void saved_x30(void) { with_x30_slot(change_for_a_while); }

static void restored_x19(void) {
    register uint64_t kept __asm__("x19") = OLD;
    *variable = OLD;
    __asm__ volatile("" : "+r"(kept));
    look(variable);
    with_x19_slot(store_astray);
    __asm__ volatile("" : "+r"(kept));
    *variable = kept;
    look(variable);
}

/* Pushes a word on a stack that is among the variables, at an address that a recording cannot know. */
static void stack_in_data(void) {
    word *top = hidden(variable + 2);
    AROUND(variable, __asm__ volatile("mov x9, sp\nmov sp, %0\nstr %1, [sp, -16]\nmov sp, x9" : : "r"(top), "r"(NEW) : "x9", "memory"));
}

#define WAY(name) {#name, name}

static const struct {
    const char *name;
    void (*run)(void);
} ways[] = {
    WAY(rodata), WAY(rodata_long_ago), WAY(rodata_restored), WAY(rodata_left_writable), WAY(rodata_by_syscall),
    WAY(rodata_by_stray_store), WAY(rodata_by_thread), WAY(rodata_mapped_over), WAY(rodata_discarded), WAY(relro),
    WAY(rodata_by_read), WAY(rodata_mapped_anew), WAY(patched_code), WAY(generated_code), WAY(rewritten_library),
    WAY(memory_file), WAY(memory_file_on_rodata), WAY(file_pwrite), WAY(file_write), WAY(file_truncate),
    WAY(file_sendfile), WAY(file_by_child), WAY(file_by_alias), WAY(file_writable), WAY(file_unmapped), WAY(file_moved),
    WAY(old_file), WAY(memfd), WAY(shared_file), WAY(shared_alias), WAY(shared_moved), WAY(shared_unmapped),
    WAY(shared_with_child), WAY(shared_then_private), WAY(system_v), WAY(read_in_thread), WAY(readv_in_thread),
    WAY(cleared_by_set_tid_address), WAY(cleared_by_clone), WAY(by_read), WAY(by_ioctl), WAY(by_getsockopt), WAY(by_wait),
    WAY(by_clock), WAY(by_poll), WAY(by_futex), WAY(by_discard), WAY(by_mapping_over), WAY(by_moving_over),
    WAY(by_recvmsg), WAY(by_brk), WAY(by_handler), WAY(by_signal_frame), WAY(by_thread), WAY(by_plain_store),
    WAY(by_stray_store), WAY(by_tagged_pointer), WAY(by_zeroing_a_line), WAY(saved_x19), WAY(saved_x29), WAY(saved_x30),
    WAY(restored_x19), WAY(stack_in_data), WAY(rseq_area),
};

int main(int count, char **arguments) {
    program = arguments[0];
    dup2(open("truth", O_WRONLY | O_CREAT | O_TRUNC, 0600), TRUTH);
    socketpair(AF_UNIX, SOCK_STREAM, 0, channel);
    for (size_t i = 0; i < sizeof ways / sizeof *ways; i++) {
        if (strcmp(ways[i].name, arguments[1]) == 0) {
            ways[i].run();
            *(word *)0 = 0;
        }
    }
    return 2;
}
