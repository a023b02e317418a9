/*
 * Carries the packets of QEMU's stub through the shared memory.
 *
 * QEMU and the program have one table of descriptors. A socket in it would take a number that the program expects to
 * get, and the program could list it, replace it or close it. So the stub is given a number that no descriptor can
 * have, and QEMU's calls to the C library for that number come here.
 */
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "plugin.h"

enum { STUB_DESCRIPTOR = INT_MAX };

/* The names of fcntl. QEMU marks the connection close-on-exec by whichever of them its build has. */
static const char *const FCNTL_NAMES[] = {"fcntl", "fcntl64", "__fcntl_time64", NULL};

static int succeed(void) {
    return 0;
}

static int on_accept(int listener, struct sockaddr *address, socklen_t *size) {
    close(listener);
    unbind("bind");
    unbind("listen");
    unbind("accept");
    for (const char *const *name = FCNTL_NAMES; *name; name++)
        rebind(*name, succeed);
    return STUB_DESCRIPTOR;
}

/* A userfaultfd that only this process can make, and with which etmdb finds the pages that have been written. */
static int userfaultfd = -1;

/* Completes the set-up when the stub first waits for a packet. By then QEMU has its signal handlers. */
static void finish_connecting(void) {
    for (const char *const *name = FCNTL_NAMES; *name; name++)
        unbind(*name);
    stop_prepare();
    start_keeping_time();
    enum { USER_MODE_ONLY = 1 };
    shared[USERFAULTFD] = userfaultfd = syscall(SYS_userfaultfd, O_CLOEXEC | USER_MODE_ONLY);
    shared[CONNECTED] = true;
}

static ssize_t on_read(int descriptor, char *buffer, size_t size) {
    static uint32_t taken;
    if (descriptor != STUB_DESCRIPTOR)
        return read(descriptor, buffer, size);
    if (!shared[CONNECTED])
        finish_connecting();
    while (shared[TO_STUB_COUNT] == taken)
        syscall(SYS_futex, &shared[TO_STUB_COUNT], FUTEX_WAIT, taken, NULL);
    /* etmdb has taken it before its first packet, and the program has yet to run. */
    if (userfaultfd >= 0) {
        close(userfaultfd);
        userfaultfd = -1;
    }
    size_t length = 0;
    while (length < size && taken != shared[TO_STUB_COUNT])
        buffer[length++] = shared[TO_STUB + taken++ % LINK_BYTES];
    watch_attend();
    if (atomic_exchange(&shared[STOP_AGAIN], false))
        stop_self();
    return length;
}

/* The stub uses recv only to wait for an acknowledgement. Nothing is lost here, so none is sent either way. */
static ssize_t on_recv(int descriptor, char *buffer, size_t size, int flags) {
    if (descriptor != STUB_DESCRIPTOR)
        return recv(descriptor, buffer, size, flags);
    *buffer = '+';
    return 1;
}

static ssize_t on_send(int descriptor, const char *buffer, size_t size, int flags) {
    if (descriptor != STUB_DESCRIPTOR)
        return send(descriptor, buffer, size, flags);
    if (size == 1 && *buffer == '+')
        return size;
    uint32_t count = shared[FROM_STUB_COUNT];
    for (size_t i = 0; i < size; i++)
        atomic_store_explicit(&shared[FROM_STUB + count++ % LINK_BYTES], (uint8_t)buffer[i], memory_order_relaxed);
    shared[FROM_STUB_COUNT] = count;
    syscall(SYS_futex, &shared[FROM_STUB_COUNT], FUTEX_WAKE, 1);
    return size;
}

bool link_install(void) {
    return rebind("bind", succeed) && rebind("listen", succeed) && rebind("accept", on_accept) &&
           rebind("read", on_read) && rebind("recv", on_recv) && rebind("send", on_send);
}
