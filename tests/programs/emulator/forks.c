/* Makes children that run the same code as their parent, by fork() and by system(). */
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

int both(int status) {
    for (volatile int i = 0; i < 1000; i++) {}
    return status;
}

int main(void) {
    int status;
    if (fork() == 0)
        _exit(both(7));
    wait(&status);
    if (status != 7 << 8 || system("exit 9") != 9 << 8)
        return 1;
    return both(0);
}
