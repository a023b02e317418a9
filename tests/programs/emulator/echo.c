/* Prints what it was given, and exits with 42. */
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    char line[64] = "nothing\n";
    for (int i = 1; i < argc; i++)
        printf("argument: <%s>\n", argv[i]);
    printf("environment: %s\n", getenv("GREETING"));
    printf("input: %s", fgets(line, sizeof line, stdin) ? line : "nothing\n");
    return 42;
}
