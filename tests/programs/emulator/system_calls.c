/* Makes system calls between two calls of `here`, with no store between those. Its arguments are a group of calls and
   a directory for its files. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/capability.h>
#include <linux/futex.h>
#include <net/if.h>
#include <netinet/in.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/shm.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#define PAGE 4096
#define READ_WRITE (PROT_READ | PROT_WRITE)
#define ANONYMOUS (MAP_PRIVATE | MAP_ANONYMOUS)

__asm__(".globl here, checked, before_call\n"
        "here: ret\n"
        "checked: mov x8, x0\nmov x0, x1\nmov x1, x2\nmov x2, x3\nmov x3, x4\nmov x4, x5\nmov x5, x6\nmov x9, x30\n"
        "bl here\nbefore_call: svc 0\nbl here\nret x9");
void here(int);
long checked(long number, long, long, long, long, long, long);

/* Each call finds these filled with a pattern that the kernel does not write. */
static char a[1024] __attribute__((aligned(16))), b[1024] __attribute__((aligned(16))), c[1024], large[600000];

static long make(int line, int may_fail, long number, long x0, long x1, long x2, long x3, long x4, long x5) {
    memset(a, 0xa5, sizeof a), memset(b, 0xa5, sizeof b), memset(c, 0xa5, sizeof c);
    long result = checked(number, x0, x1, x2, x3, x4, x5);
    if (result < 0 && !may_fail) {
        fprintf(stderr, "line %d: %s\n", line, strerror(-result));
        exit(1);
    }
    return result;
}

#define SIX(x0, x1, x2, x3, x4, x5, ...) (long)(x0), (long)(x1), (long)(x2), (long)(x3), (long)(x4), (long)(x5)
#define CALL(name, ...) make(__LINE__, 0, SYS_##name, SIX(__VA_ARGS__, 0, 0, 0, 0, 0))
/* For a call that is meant to fail, or that some QEMUs or hosts lack. */
#define TRY(name, ...) make(__LINE__, 1, SYS_##name, SIX(__VA_ARGS__, 0, 0, 0, 0, 0))
#define LENGTH(bytes) (&(socklen_t){bytes})

static int file_of(const char *name, size_t size) {
    int file = open(name, O_RDWR | O_CREAT | O_TRUNC, 0600);
    for (size_t i = 0; i < size; i++)
        large[i] = i % 251 + 1;
    write(file, large, size);
    memset(large, 0, size);
    return file;
}

static void files(void) {
    int file = file_of("data", sizeof large), ends[2];
    struct iovec vector[] = {{a, 3}, {NULL, 0}, {b, 100}, {large, sizeof large}};
    CALL(pread64, file, a, 100, 7);
    CALL(pread64, file, large, sizeof large, 1);
    CALL(preadv, file, vector, 4, 5);
    lseek(file, -50, SEEK_END);
    CALL(readv, file, vector, 3);
    TRY(pread64, file, 8, 8, 0);
    CALL(fstat, file, a);
    CALL(newfstatat, AT_FDCWD, "data", a);
    CALL(statx, AT_FDCWD, "data", 0, STATX_BASIC_STATS, a);
    CALL(fstatfs, file, a);
    CALL(getcwd, a, sizeof a);
    CALL(getdents64, open(".", O_RDONLY), a, sizeof a);
    CALL(readlinkat, AT_FDCWD, "/proc/self/exe", a, sizeof a);
    CALL(readlinkat, AT_FDCWD, "/proc/self/cwd", a, sizeof a);
    TRY(fsetxattr, file, "user.name", "value", 5);
    TRY(fgetxattr, file, "user.name", a, sizeof a);
    TRY(flistxattr, file, a, sizeof a);
    TRY(name_to_handle_at, AT_FDCWD, "data", &(uint32_t[34]){128}, a);
    CALL(pipe2, ends);
    CALL(sendfile, ends[1], file, &(long){3}, 10);
    CALL(splice, file, &(long){3}, ends[1], NULL, 10);
    TRY(copy_file_range, file, &(long){3}, file_of("copy", 0), &(long){0}, 10);
    CALL(fcntl, file, F_GETLK, &(struct flock){F_WRLCK});
    CALL(fcntl, file, F_OFD_GETLK, &(struct flock){F_WRLCK});
    CALL(fcntl, file, F_GETOWN_EX, a);
    CALL(ioctl, ends[0], FIONREAD, a);
    CALL(ioctl, ends[0], FIONBIO, &(int){1});

    int epoll = epoll_create1(0);
    CALL(epoll_ctl, epoll, EPOLL_CTL_ADD, ends[0], (&(struct epoll_event){EPOLLIN, {.u64 = -1}}));
    CALL(epoll_pwait, epoll, a, 4, 0);
    CALL(ppoll, ((struct pollfd[]){{ends[0], POLLIN}, {ends[1], POLLOUT}}), 2, &(struct timespec){5});
    dup2(ends[0], 70);
    CALL(pselect6, 71, ((long[]){1L << ends[1], 1 << 6}), NULL, ((long[]){0, 1 << 6}), &(struct timespec){5});

    int terminal = open("/dev/ptmx", O_RDWR | O_NOCTTY);
    enum { TCGETS2_REQUEST = 0x802c542a };
    for (long *request = (long[]){TCGETS, TCGETS2_REQUEST, TIOCGWINSZ, TIOCGPGRP, TIOCGPTN, 0}; *request; request++)
        TRY(ioctl, terminal, *request, a);
}

static void sockets(void) {
    int ends[2];
    CALL(socketpair, AF_UNIX, SOCK_DGRAM, 0, ends);
    bind(ends[1], &(struct sockaddr){AF_UNIX}, sizeof(sa_family_t));
    setsockopt(ends[0], SOL_SOCKET, SO_PASSCRED, &(int){1}, sizeof(int));
    struct iovec text = {"a message", 9}, vector[] = {{a, 4}, {a + 100, 100}};
    struct mmsghdr sent[] = {{{.msg_iov = &text, 1}}, {{.msg_iov = &text, 1}}, {{.msg_iov = &text, 1}}};
    CALL(sendmmsg, ends[1], sent, 3);
    CALL(sendmmsg, ends[1], sent, 1);
    CALL(recvmsg, ends[0], (&(struct msghdr){b, 100, vector, 2, c, 200, -1}));
    CALL(recvfrom, ends[0], a, 4, MSG_TRUNC, b, LENGTH(100));
    struct mmsghdr received[] = {{{b, 100, vector, 1, c, 200}}, {{b + 200, 100, vector + 1, 1, c + 200, 200}}};
    CALL(recvmmsg, ends[0], received, 2);
    TRY(recvfrom, ends[0], a, 4, MSG_DONTWAIT, b, LENGTH(100));
    CALL(getsockopt, ends[0], SOL_SOCKET, SO_TYPE, a, LENGTH(100));
    CALL(getsockopt, ends[0], SOL_SOCKET, SO_PEERCRED, a, LENGTH(100));

    struct sockaddr name = {AF_UNIX, "socket"};
    int listener = socket(AF_UNIX, SOCK_STREAM, 0), client = socket(AF_UNIX, SOCK_STREAM, 0);
    bind(listener, &name, sizeof name), listen(listener, 1), connect(client, &name, sizeof name);
    CALL(accept4, listener, a, LENGTH(100));
    CALL(getsockname, listener, a, LENGTH(100));
    CALL(getpeername, client, a, LENGTH(5));
    TRY(ioctl, client, SIOCGIFINDEX, &(struct ifreq){"lo"});
}

static void process(void) {
    CALL(uname, a);
    CALL(sysinfo, a);
    CALL(times, a);
    CALL(getrusage, 0, a);
    CALL(prlimit64, 0, 0, NULL, a);
    CALL(getrandom, a, 100);
    CALL(getresuid, a, b, c);
    CALL(getgroups, 0);
    TRY(getgroups, 256, a);
    CALL(capget, &(struct __user_cap_header_struct){_LINUX_CAPABILITY_VERSION_3}, a);
    CALL(getcpu, a, b);
    CALL(sched_getaffinity, 0, sizeof a, a);
    CALL(sched_getparam, 0, a);
    CALL(sched_getattr, 0, a, 56);
    CALL(sched_rr_get_interval, 0, a);
    CALL(prctl, PR_GET_NAME, a);
    CALL(prctl, PR_GET_PDEATHSIG, a);
    CALL(futex, &(int){0}, FUTEX_WAKE_OP, 1, 1, a, FUTEX_OP(FUTEX_OP_SET, 5, 0, 0));

    struct itimerspec far = {{100}, {100}};
    int timer, timer_file = CALL(timerfd_create, CLOCK_MONOTONIC);
    CALL(clock_gettime, CLOCK_REALTIME, a);
    CALL(gettimeofday, a, b);
    CALL(nanosleep, (&(struct timespec){0, 1}), a);
    CALL(setitimer, ITIMER_VIRTUAL, &far, a);
    CALL(getitimer, ITIMER_VIRTUAL, a);
    CALL(timer_create, CLOCK_MONOTONIC, &(struct sigevent){.sigev_notify = SIGEV_NONE}, &timer);
    CALL(timer_settime, timer, 0, &far, a);
    CALL(timer_gettime, timer, a);
    CALL(timerfd_settime, timer_file, 0, &far, a);
    CALL(timerfd_gettime, timer_file, a);
    TRY(adjtimex, &(long[26]){0});

    long both = 1 << (SIGUSR1 - 1) | 1 << (SIGCHLD - 1);
    CALL(rt_sigaction, SIGUSR1, NULL, a, 8);
    CALL(sigaltstack, NULL, a);
    CALL(rt_sigprocmask, SIG_BLOCK, &both, a, 8);
    raise(SIGUSR1);
    CALL(rt_sigpending, a, 8);
    CALL(rt_sigtimedwait, &both, a, NULL, 8);
    CALL(wait4, fork() ?: (_exit(7), 0), a, 0, b);
    CALL(waitid, P_PID, fork() ?: (_exit(7), 0), a, WEXITED, b);
}

/* The table lacks this request, whose structure points to its buffer. */
static void undescribed(void) {
    char *untouched = mmap(NULL, 1 << 20, READ_WRITE, ANONYMOUS, -1, 0);
    int inet = socket(AF_INET, SOCK_DGRAM, 0);
    CALL(ioctl, inet, SIOCGIFCONF, (&(struct ifconf){PAGE, {untouched + 5 * PAGE - 8}}));
    CALL(ioctl, inet, SIOCGIFCONF, (&(struct ifconf){sizeof a, {a}}));
}

#define MAP(...) ((char *)CALL(mmap, __VA_ARGS__))

static void mappings(void) {
    char *top = (char *)CALL(brk, 0);
    CALL(brk, top + 3 * PAGE + 100);
    memset(top, 1, 3 * PAGE + 100);
    CALL(brk, top + 50);
    CALL(brk, top + 5 * PAGE + 7);

    char *pages = MAP(NULL, 8 * PAGE - 1, READ_WRITE, ANONYMOUS, -1);
    memset(pages, 2, 8 * PAGE);
    CALL(mincore, pages, 8 * PAGE, a);
    CALL(madvise, pages, PAGE, MADV_DONTNEED);
    CALL(madvise, pages + PAGE, PAGE, MADV_WILLNEED);
    MAP(pages + 2 * PAGE, 1, READ_WRITE, ANONYMOUS | MAP_FIXED, -1);
    CALL(munmap, pages + 7 * PAGE, PAGE);
    char *place = MAP(NULL, 16 * PAGE, PROT_NONE, ANONYMOUS, -1);
    CALL(mremap, pages + 3 * PAGE, 4 * PAGE, 6 * PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, place);
    CALL(mprotect, place + 8 * PAGE, PAGE, READ_WRITE);
    CALL(mremap, place, 6 * PAGE, 2 * PAGE);
    CALL(mremap, place, 2 * PAGE, 4 * PAGE, MREMAP_MAYMOVE);
    CALL(madvise, (uintptr_t)(large + PAGE) & -PAGE, (large[PAGE] = 3, PAGE), MADV_DONTNEED);

    int file = file_of("data", 100 * PAGE + 5);
    char *whole = MAP(NULL, 101 * PAGE, READ_WRITE, MAP_PRIVATE, file);
    whole[PAGE] = 0;
    CALL(madvise, whole + PAGE, PAGE, MADV_DONTNEED);
    CALL(mprotect, MAP(NULL, 10, PROT_NONE, MAP_PRIVATE, file, PAGE), PAGE, PROT_READ);
    CALL(mremap, MAP(NULL, PAGE, PROT_READ, MAP_PRIVATE, file), PAGE, 3 * PAGE, MREMAP_MAYMOVE);
    fchmod(file, 0400);
    MAP(NULL, 2 * PAGE, PROT_READ, MAP_SHARED, file);

    /* This file is written only while it is not mapped. */
    int rewritten = file_of("rewritten", PAGE);
    CALL(munmap, MAP(NULL, PAGE, PROT_READ, MAP_PRIVATE, rewritten), PAGE);
    pwrite(rewritten, "new", 3, 0);
    MAP(NULL, PAGE, PROT_READ, MAP_PRIVATE, rewritten);

    char *shared = MAP(NULL, PAGE, READ_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1);
    MAP(shared, PAGE, READ_WRITE, ANONYMOUS | MAP_FIXED, -1);
    int segment = shmget(IPC_PRIVATE, 2 * PAGE, 0600);
    long attached = CALL(shmat, segment);
    CALL(shmctl, segment, IPC_STAT, a);
    shmctl(segment, IPC_RMID, NULL);
    CALL(shmdt, attached);
}

static void signals(void) {
    signal(SIGUSR1, here);
    raise(SIGUSR1);
    signal(SIGUSR2, SIG_IGN);
    raise(SIGUSR2);
    raise(SIGWINCH);
    sigaltstack(&(stack_t){large, 0, sizeof large}, NULL);
    sigaction(SIGUSR2, &(struct sigaction){.sa_handler = here, .sa_flags = SA_ONSTACK | SA_SIGINFO}, NULL);
    raise(SIGUSR2);
}

static int reply[2];

/* Waits until the main thread is blocked in its read. */
static void wait_for_read(void) {
    char name[64], text[64] = "", wanted[64];
    sprintf(name, "/proc/self/task/%d/syscall", getpid());
    sprintf(wanted, " 0x%x %p ", reply[0], a);
    while (!strstr(text, wanted)) {
        sched_yield();
        int file = open(name, O_RDONLY);
        read(file, text, sizeof text - 1);
        close(file);
    }
}

static void *echo(void *unused) {
    wait_for_read();
    here(0);
    write(reply[1], "hello", 5);
    return NULL;
}

/* The second thread is given the first one's stack. The main thread waits for a reply from each. */
static void threads(void) {
    pipe(reply);
    for (int i = 0; i < 2; i++) {
        pthread_t thread;
        pthread_create(&thread, NULL, echo, NULL);
        read(reply[0], a, 100);
        pthread_join(thread, NULL);
    }
}

static void write_reply(int signal) {
    write(reply[1], "hello", 5);
}

static void *interrupt_read(void *unused) {
    wait_for_read();
    tgkill(getpid(), getpid(), SIGUSR1);
    return NULL;
}

static void restart(void) {
    pthread_t thread;
    pipe(reply);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = write_reply, .sa_flags = SA_RESTART}, NULL);
    pthread_create(&thread, NULL, interrupt_read, NULL);
    read(reply[0], a, 100);
    pthread_join(thread, NULL);
}

static void registers(void) {
    uint64_t dczid, midr, isar0;
    __asm__("mrs %0, dczid_el0\nmrs %1, midr_el1\nmrs %2, id_aa64isar0_el1" : "=r"(dczid), "=r"(midr), "=r"(isar0));
    ((void (*)(uint64_t, uint64_t, uint64_t))here)(dczid, midr, isar0);
}

int main(int count, char **arguments) {
    if (chdir(arguments[2]) != 0)
        return 2;
#define GROUP(name) if (strcmp(arguments[1], #name) == 0) name()
    GROUP(files);
    GROUP(sockets);
    GROUP(process);
    GROUP(undescribed);
    GROUP(mappings);
    GROUP(signals);
    GROUP(threads);
    GROUP(restart);
    GROUP(registers);
    return 0;
}
