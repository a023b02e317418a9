/* Parses, sorts and prints the lines of a file, with musl's stdio, malloc, regular expressions and mathematics. */
#include <math.h>
#include <regex.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct record {
    char *word;
    double weight;
};

static int compare(const void *left, const void *right) {
    return strcmp(((const struct record *)left)->word, ((const struct record *)right)->word);
}

int main(int argc, char **argv) {
    FILE *file = fopen(argv[1], "r");
    regex_t pattern;
    if (!file || regcomp(&pattern, "^k.*[aeiou]$", REG_EXTENDED | REG_NOSUB))
        return 1;
    struct record *records = NULL;
    size_t count = 0;
    char word[32];
    double number;
    while (fscanf(file, "%lf %31s %*[^\n]", &number, word) == 2) {
        records = realloc(records, (count + 1) * sizeof *records);
        double weight = regexec(&pattern, word, 0, NULL, 0) ? sin(number) : pow(number, 0.3);
        records[count++] = (struct record){strdup(word), weight};
    }
    qsort(records, count, sizeof *records, compare);
    for (size_t i = 0; i < count; i++) {
        printf("%-12s %g\n", records[i].word, records[i].weight);
        free(records[i].word);
    }
    return count == 0;
}
