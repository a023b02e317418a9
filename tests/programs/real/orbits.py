"""Follows orbits for as many steps as the argument says, with a locale and a signal handler."""

# Their wrappers would first be compiled, which takes longer than all the rest.
import _locale
import _signal
import math
import sys

signals = []
_locale.setlocale(_locale.LC_ALL, "C.UTF-8")
_signal.signal(_signal.SIGUSR1, lambda number, frame: signals.append(number))

steps = int(sys.argv[1])
place, speed, visits = 1 + 0j, 0.9j, {}
for step in range(steps):
    speed -= 0.01 * place / abs(place) ** 3
    place += 0.01 * speed
    sector = f"región {math.atan2(place.imag, place.real):.1f}".upper()
    visits.setdefault(sector, []).append(math.log(abs(place)) * math.sin(step))
    if step % 100 == 0:
        _signal.raise_signal(_signal.SIGUSR1)

for sector in sorted(visits, key=_locale.strxfrm):
    print(sector, math.fsum(sorted(visits[sector])))
assert len(signals) == math.ceil(steps / 100)
