/*
 * Lets one thread at a time run guest code, as on one core. QEMU's stub breaks if two threads stop at once, and the
 * ring has room for one writer.
 *
 * A thread waits for its turn only in a system call. Anywhere else its registers may be stale, and QEMU may need it to
 * reach the end of its block. So a thread that has had its share is stopped, and etmdb makes it call PARK.
 */
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "plugin.h"

enum { TICK_MICROSECONDS = 1000, TICKS_PER_TURN = 10 };

struct thread {
    pid_t id;
    /* In a system call during which the turn may be taken from it. */
    bool in_call;
    bool interrupted;
    /* Its place in the queue, or zero if it is not waiting. */
    uint64_t ticket;
    pthread_cond_t wake;
    struct thread *next;
};

static __thread struct thread self;
/* Stands for a thread that has not yet called the plugin. It has the turn, since it has nowhere to wait for one. */
static struct thread newborn;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
/* Newest first. */
static struct thread *threads;
static struct thread *owner = &newborn;
static uint64_t last_ticket;
/* For how long another thread has been waiting for this turn to end. */
static unsigned ticks;
static bool owner_must_stop;
static pthread_key_t exit_key;

atomic_bool attention = true;

static bool is_named(const struct thread *thread, unsigned word) {
    return shared[word] == (uint32_t)thread->id;
}

static bool may_run(const struct thread *thread) {
    return !shared[ONLY] || is_named(thread, ONLY);
}

static struct thread *first_in_queue(void) {
    struct thread *first = NULL;
    for (struct thread *thread = threads; thread; thread = thread->next)
        if (thread->ticket && may_run(thread) && (!first || thread->ticket < first->ticket))
            first = thread;
    return first;
}

static void pass_turn(void) {
    ticks = 0;
    owner_must_stop = false;
    owner = first_in_queue();
    if (owner) {
        owner->ticket = 0;
        pthread_cond_signal(&owner->wake);
    }
}

/* Only a thread in a call, and under the lock: anywhere else the signal could make the stub's read() fail. */
static void interrupt_call(struct thread *thread) {
    if (thread->in_call && !thread->interrupted) {
        thread->interrupted = true;
        stop_other(thread->id);
    }
}

static void tick(void) {
    bool contended = first_in_queue();
    ticks = contended ? ticks + 1 : 0;
    if (owner && owner->in_call && contended)
        pass_turn();

    if (owner && !owner->in_call && (shared[INTERRUPT] || ticks >= TICKS_PER_TURN))
        attention = owner_must_stop = true;

    /* With every thread asleep, an interrupt stops the one that is being stepped, or else the oldest. */
    struct thread *sleeper = NULL;
    for (struct thread *thread = threads; thread; thread = thread->next) {
        if (is_named(thread, SUMMONED))
            interrupt_call(thread);
        if (may_run(thread) && !(sleeper && is_named(sleeper, STEPPING)))
            sleeper = thread;
    }
    if (shared[INTERRUPT] && sleeper && (!owner || owner->in_call))
        interrupt_call(sleeper);
}

static void *keep_time(void *unused) {
    for (;;) {
        pthread_mutex_lock(&lock);
        tick();
        bool alone = threads && !threads->next;
        pthread_mutex_unlock(&lock);
        usleep(TICK_MICROSECONDS * (alone ? TICKS_PER_TURN : 1));
    }
    return NULL;
}

/* Runs after QEMU has taken the thread off the list that the stub walks. */
static void on_thread_exit(void *unused) {
    if (forked)
        return;
    pthread_mutex_lock(&lock);
    struct thread **link = &threads;
    while (*link != &self)
        link = &(*link)->next;
    *link = self.next;
    if (is_named(&self, ONLY))
        shared[ONLY] = 0;
    pass_turn();
    pthread_mutex_unlock(&lock);
}

void start_service_thread(void *(*body)(void *)) {
    sigset_t all, old;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &old);
    if (pthread_create(&thread, NULL, body, NULL) != 0)
        abort();
    pthread_sigmask(SIG_SETMASK, &old, NULL);
}

static void adopt_self(void) {
    /* Not at installation, which is before QEMU has its signal handlers. */
    if (!threads) {
        stop_prepare();
        pthread_key_create(&exit_key, on_thread_exit);
        start_service_thread(keep_time);
    }
    self = (struct thread){.id = syscall(SYS_gettid), .wake = PTHREAD_COND_INITIALIZER, .next = threads};
    pthread_setspecific(exit_key, &self);
    owner = threads = &self;
    ticks = 0;
    owner_must_stop = !may_run(&self);
}

void turn_attend(void) {
    pthread_mutex_lock(&lock);
    if (!self.id)
        adopt_self();
    bool stop = owner_must_stop;
    attention = owner_must_stop = false;
    pthread_mutex_unlock(&lock);

    /* The program has gone on, so it is too late to restart its last call. */
    shared[RESTART] = 0;
    announce_thread(self.id);
    if (stop)
        stop_self();
}

void turn_call(enum call_kind kind) {
    pthread_mutex_lock(&lock);
    self.in_call = kind == CALL_BRIEF || kind == CALL_WAITS;
    if (kind == CALL_WAITS) {
        pass_turn();
    } else if (kind == CALL_SPAWNS) {
        owner = &newborn;
        attention = true;
    }
    pthread_mutex_unlock(&lock);
}

bool turn_return(bool failed) {
    pthread_mutex_lock(&lock);
    bool spawned_nothing = failed && !self.in_call && owner == &newborn;
    bool interrupted = self.interrupted;
    self.in_call = self.interrupted = false;
    if (spawned_nothing)
        owner = &self;
    if (owner != &self) {
        self.ticket = ++last_ticket;
        if (!owner || owner->in_call)
            pass_turn();
        while (owner != &self)
            pthread_cond_wait(&self.wake, &lock);
    }
    pthread_mutex_unlock(&lock);
    announce_thread(self.id);
    return interrupted;
}

bool turn_should_stop(void) {
    return shared[INTERRUPT] || is_named(&self, SUMMONED) || is_named(&self, STEPPING);
}
