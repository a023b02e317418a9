/*
 * Crashes with its stack destroyed, so a core file shows nothing. One key is too long for its buffer, and copy_key
 * overwrites the return address of load_settings, two frames up.
 */
#include <stdio.h>
#include <stdlib.h>

static const char *const lines[] = {
    "width=80",
    "height=24",
    "colour_of_the_status_line_when_idle=3",
};

static const char *copy_key(char *key, const char *line) {
    while (*line != '=')
        *key++ = *line++;
    *key = '\0';
    return line + 1;
}

static int parse_line(const char *line) {
    char key[16];
    const char *value = copy_key(key, line);
    return atoi(value);
}

static int load_settings(void) {
    static int line, total;
    for (line = 0; line < 3; line++)
        total += parse_line(lines[line]);
    return total;
}

int main(void) {
    printf("total: %d\n", load_settings());
    return 0;
}
