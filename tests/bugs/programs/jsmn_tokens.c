/* cause: overflow. The bug is planted in jsmn, which takes one token more than it has room for. */
#include <string.h>

#include "busy.h"
#include "jsmn.h"

static OPAQUE jsmntok_t *parse(const char *text, jsmntok_t *tokens, unsigned count) {
    jsmn_parser parser;
    jsmn_init(&parser);
    jsmn_parse(&parser, text, strlen(text), tokens, count);
    return tokens;
}

int main(void) {
    busy();
    jsmntok_t *tokens = malloc(8 * sizeof *tokens); /* allocated */
    char *volatile reply = malloc(8 * sizeof *tokens);
    parse("{\"sizes\": [1, 2, 3, 4, 5, 6, 7, 8]}", tokens, 8);
    busy();
    free(reply);
    return 0;
}
