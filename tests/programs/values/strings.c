/* glibc's formatting, parsing, sorting and regular expressions. */
#define _GNU_SOURCE
#include <regex.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "finish.h"

static int by_text(const void *a, const void *b) {
    return strcmp(*(char *const *)a, *(char *const *)b);
}

int main(void) {
    char *words[16];
    regex_t pattern;
    long matches = 0;
    regcomp(&pattern, "[0-9]+\\.5", REG_EXTENDED | REG_NOSUB);
    for (int i = 0; i < 16; i++)
        asprintf(&words[i], "%s-%d.%d", i % 3 ? "item" : "a rather longer name than the others", i * 37 % 16, i % 8);
    qsort(words, 16, sizeof *words, by_text);
    for (int i = 0; i < 16; i++)
        matches += regexec(&pattern, words[i], 0, NULL, 0) == 0 && strtod(strrchr(words[i], '-') + 1, NULL) > 0;
    printf("%ld of them, the first being %s\n", matches, words[0]);
    finish(matches == 2);
}
