/* cause: double-free. An error path frees a buffer that its owner frees too. */
#include "busy.h"

struct request {
    char *body;
    int status;
};

static OPAQUE void receive(struct request *request) {
    request->body = malloc(100); /* allocated */
}

static OPAQUE void reject(struct request *request) {
    free(request->body); /* freed */
    request->status = 400;
}

static OPAQUE void finish(struct request *request) {
    free(request->body); /* freed-again */
}

int main(void) {
    static struct request request;
    receive(&request);
    reject(&request);
    busy();
    finish(&request);
    return 0;
}
