/* Orbits in double precision, and libm in both. */
#include <math.h>

#include "finish.h"

struct body {
    double x, y, vx, vy;
    float mass;
};

int main(int argc, char **argv) {
    struct body bodies[4];
    for (int i = 0; i < 4; i++)
        bodies[i] = (struct body){cos(i * argc), sin(i * argc), 0, 0.1 * i, expf(-i)};
    for (int step = 0; step < 12; step++) {
        for (struct body *a = bodies; a < bodies + 4; a++) {
            for (struct body *b = bodies; b < bodies + 4; b++) {
                double dx = b->x - a->x, dy = b->y - a->y, pull = b->mass / pow(sqrt(dx * dx + dy * dy) + 0.1, 3);
                a->vx += dx * pull / 100;
                a->vy += dy * pull / 100;
            }
            a->x += a->vx / 100;
            a->y += a->vy / 100;
        }
    }
    finish(lround(bodies[0].x) == 1);
}
