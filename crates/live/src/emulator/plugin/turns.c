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
    /* Whether the thread is in a system call during which the turn may be taken from it. */
    bool in_call;
    bool interrupted;
    /* The thread's place in the queue, or zero if it is not waiting. */
    uint64_t ticket;
    pthread_cond_t wake;
    struct thread *next;
};

static __thread struct thread self;
/* A stand-in for a thread that has not yet called the plugin. It has the turn, since it has nowhere to wait for one. */
static struct thread newborn;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
/* The threads that have called the plugin, newest first. */
static struct thread *threads;
/* The thread that has the turn, or NULL. */
static struct thread *owner = &newborn;
static uint64_t last_ticket;
/* How many ticks another thread has waited for this turn to end. A thread that may not run just now counts too. */
static unsigned ticks;
/* Whether the owner has begun a block in this turn. Time counts only from then, so that every turn makes progress. */
static bool owner_has_run;
static pthread_key_t exit_key;

atomic_bool attention = true;

/* Returns whether a word of the shared memory, such as ONLY, holds this thread's ID. */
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

static bool is_anyone_waiting(void) {
    for (struct thread *thread = threads; thread; thread = thread->next)
        if (thread->ticket)
            return true;
    return false;
}

static void give_turn(struct thread *thread) {
    owner = thread;
    ticks = 0;
    shared[TURN_IS_OVER] = owner_has_run = false;
    attention = true;
}

static bool owner_must_stop(void) {
    return shared[INTERRUPT] || shared[PAUSE] || !may_run(owner) || (shared[TURN_IS_OVER] && first_in_queue());
}

static void pass_turn(void) {
    give_turn(first_in_queue());
    if (owner) {
        owner->ticket = 0;
        pthread_cond_signal(&owner->wake);
    }
}

/* Stops a thread if it is in a system call. Any other thread stops by itself. The caller holds the lock. */
static void interrupt_call(struct thread *thread) {
    if (thread->in_call && !thread->interrupted) {
        thread->interrupted = true;
        stop_other(thread->id);
    }
}

/* Ends a turn that has lasted long enough, and stops the threads that etmdb asks for. The caller holds the lock. */
static void tick(void) {
    ticks = owner_has_run && is_anyone_waiting() ? ticks + 1 : 0;
    shared[TURN_IS_OVER] = ticks >= TICKS_PER_TURN;
    if (owner && owner->in_call && first_in_queue())
        pass_turn();

    if (owner && !owner->in_call && owner_must_stop())
        attention = true;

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
    /* A program that changes its user loses the parent-death signal. */
    while (getppid() == etmdb) {
        pthread_mutex_lock(&lock);
        tick();
        bool alone = !threads || !threads->next;
        pthread_mutex_unlock(&lock);
        usleep(TICK_MICROSECONDS * (alone ? TICKS_PER_TURN : 1));
    }
    kill(getpid(), SIGKILL);
    return NULL;
}

/* Returns the thread that a stop would disturb least: one whose call has returned, or else the oldest. */
static struct thread *easiest_to_stop(void) {
    struct thread *easiest = NULL;
    for (struct thread *thread = threads; thread; thread = thread->next)
        if (!easiest || thread->ticket || !easiest->ticket)
            easiest = thread;
    return easiest;
}

/* Forgets an exiting thread, and passes its turn on. QEMU has by now taken it off the list that the stub walks. */
static void on_thread_exit(void *unused) {
    if (forked)
        return;
    pthread_mutex_lock(&lock);
    struct thread **link = &threads;
    while (*link != &self)
        link = &(*link)->next;
    *link = self.next;
    /* No other thread may run, but the stub can speak only through one of them. */
    if (is_named(&self, ONLY) && threads)
        shared[ONLY] = shared[SUMMONED] = easiest_to_stop()->id;
    pass_turn();
    pthread_mutex_unlock(&lock);
}

void start_keeping_time(void) {
    sigset_t all, old;
    pthread_t thread;
    pthread_key_create(&exit_key, on_thread_exit);
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &old);
    if (pthread_create(&thread, NULL, keep_time, NULL) != 0)
        abort();
    pthread_sigmask(SIG_SETMASK, &old, NULL);
}

/* Adds the calling thread to `threads`, and gives it the turn that `newborn` held for it. */
static void adopt_self(void) {
    self = (struct thread){.id = syscall(SYS_gettid), .wake = PTHREAD_COND_INITIALIZER, .next = threads};
    pthread_setspecific(exit_key, &self);
    threads = &self;
    give_turn(&self);
}

void turn_attend(void) {
    pthread_mutex_lock(&lock);
    if (!self.id)
        adopt_self();
    bool stop = owner_must_stop();
    owner_has_run = true;
    attention = false;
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
        give_turn(&newborn);
    }
    pthread_mutex_unlock(&lock);
}

bool turn_return(bool failed) {
    pthread_mutex_lock(&lock);
    bool spawned_nothing = failed && !self.in_call && owner == &newborn;
    bool interrupted = self.interrupted;
    self.in_call = self.interrupted = false;
    if (spawned_nothing)
        give_turn(&self);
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
    return shared[INTERRUPT] || shared[PAUSE] || shared[CATCHING] || is_named(&self, SUMMONED) ||
           is_named(&self, STEPPING);
}
