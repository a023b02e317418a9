"""Runs the benchmarks, and prints a row of Markdown for each figure. Start it through scripts/bench."""

from __future__ import annotations

import argparse
import os
import re
import tempfile
from pathlib import Path

import debugging
import decoding
from measure import HEADING, Bench, output, processor

ROWS = {
    "one-job": decoding.one_job,
    "two-jobs": decoding.two_jobs,
    "protocols": decoding.protocols,
    "large-program": decoding.large_program,
    "threads": decoding.threads,
    "scaling": decoding.scaling,
    "moves": debugging.moves,
    "reverse-next": debugging.reverse_next,
    "recursion": debugging.recursion,
    "live-stops": debugging.live_stops,
    "source-step": debugging.source_step,
    "emulator": debugging.emulator,
}


def machine(scratch: str) -> str:
    tools = (["gdb-multiarch"], [os.environ["ETMDB_QEMU"]], ["perf"])
    versions = [re.findall(r"\d+\.\d+", output([*tool, "--version"]))[0] for tool in tools]
    opencsd = re.findall(
        r"Library Version : (\S+)", output(["env", "-C", scratch, "trc_pkt_lister", "-help"], check=False)
    )[0]
    return "{} GDB {}, QEMU {}, perf {}, OpenCSD {}.".format(processor(), *versions, opencsd)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description="Measures etmdb's speed and memory.")
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; by default, all")
    names = parser.parse_args().rows
    for name in names:
        if name not in ROWS:
            parser.error(f"there is no row {name!r}: choose from {', '.join(ROWS)}")
    with tempfile.TemporaryDirectory() as scratch:
        print(f"{machine(scratch)}\n\n{HEADING}", flush=True)
        bench = Bench(Path(scratch))
        for name in names or ROWS:
            for row in ROWS[name](bench):
                print(row.markdown(name), flush=True)


if __name__ == "__main__":
    main()
