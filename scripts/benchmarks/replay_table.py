"""Runs the benchmarks of past values, and prints a row of Markdown for each. Start it through scripts/bench-replay."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import replaying
from measure import HEADING, processor

ROWS = {
    "forward": replaying.forward,
    "watchpoint": replaying.watchpoint,
    "first-value": replaying.first_value,
    "condition": replaying.condition,
    "recording": replaying.recording,
    "heap": replaying.heap,
    "memory": replaying.memory,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench-replay", description="Measures what past values cost.")
    parser.add_argument("--older", type=Path, metavar="BINARY", help="another etmdb to compare with")
    parser.add_argument("--percent", type=int, default=100, metavar="N", help="scale the programs' work")
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; by default, all")
    options = parser.parse_args()
    for name in options.rows:
        if name not in ROWS:
            parser.error(f"there is no row {name!r}: choose from {', '.join(ROWS)}")
    with tempfile.TemporaryDirectory() as scratch:
        print(f"{processor()}\n\n{HEADING}", flush=True)
        bench = replaying.ReplayBench(Path(scratch), options.percent, options.older)
        for name in options.rows or ROWS:
            for row in ROWS[name](bench):
                print(row.markdown(name), flush=True)


if __name__ == "__main__":
    main()
