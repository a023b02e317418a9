/* cause: use-after-free. A cache keeps a session that has been closed, and a note takes its place. */
#include <stdio.h>
#include <string.h>

#include "busy.h"

struct session {
    char user[24];
    void (*on_timeout)(struct session *);
};

static struct session *last_active;

static void log_timeout(struct session *session) {
    printf("%s timed out\n", session->user);
}

static OPAQUE struct session *open_session(const char *user) {
    struct session *session = malloc(sizeof *session); /* allocated */
    strncpy(session->user, user, sizeof session->user - 1);
    session->on_timeout = log_timeout;
    return last_active = session;
}

static OPAQUE void close_session(struct session *session) {
    free(session); /* freed */
}

static OPAQUE char *keep_note(const char *text) {
    return strdup(text); /* reused */
}

int main(void) {
    close_session(open_session("ada"));
    char *note = keep_note("remember to water the geraniums");
    unsigned sum = busy();
    last_active->on_timeout(last_active); /* used */
    return sum + note[0];
}
