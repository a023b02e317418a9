/* Frees a job without taking it off its list, and much later follows the pointer that free has overwritten. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct job {
    char *title;
    int number;
    struct job *next;
};

static struct job *jobs;

static void submit(int number) {
    char title[32];
    snprintf(title, sizeof title, "job %d", number);
    struct job *job = malloc(sizeof *job);
    *job = (struct job){strdup(title), number, jobs};
    jobs = job;
}

static void cancel(int number) {
    struct job *job = jobs;
    while (job->number != number)
        job = job->next;
    free(job);
}

int main(void) {
    for (int number = 0; number < 10; number++)
        submit(number);
    cancel(4);
    for (int tick = 0; tick < 50; tick++)
        printf("tick %d\n", tick);
    int initials = 0;
    for (struct job *job = jobs; job; job = job->next)
        initials += job->title[0];
    return initials == 0;
}
